"""Results and checkpoints of earlier versions, brought up to date once, as they are loaded."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from fl_dp.base.config.schema import flattened
from fl_dp.base.notes import Note
from fl_dp.privacy.choices import MECHANISMS, TRUSTS

# In `result.json`. It rises with each correction, and a result without it is of revision 1.
GUARANTEE_REVISION = 3

# Before revision 3 a note was stored as its sentence alone. These are those sentences, which no
# longer change, and each group is a value of the note.
_SENTENCES = {
    "scaled_inputs": r"The inputs were scaled",
    "scaled_targets": r"The targets were scaled",
    "filled": r"Missing numbers are filled",
    "draft_schema": r"The schema is a draft",
    "dropped_rows": r"Rows with (?P<lack>a missing value|no label or client) were dropped",
    "found_categories": r"The categories of",
    "found_labels": r"The set of labels",
    "counted_classes": r"The number of classes",
    "image_form": r"The (?P<taken>[a-z ]+) of the images came from the data",
    "inferred_task": r"The task, and so the loss",
    "stratified_split": r"The (?P<held_out>test|validation) split was taken",
    "partition_by_label": r"partition=(?P<partition>\w+) divided",
    "partition_by_number": r"The division among clients",
    "found_clients": r"The set of clients",
    "seeded_noise": r"The noise is seeded",
    "own_noise": r"The privacy loss is your own claim: (?P<name>.*) states it",
    "projected": r"The projected guarantee",
    "simulated_masks": r"Secure aggregation was simulated",
    "public_sizes": r"Each client's number of examples",
    "diagnostics": r"The diagnostics (?P<names>.*) in metrics\.csv",
    "site_scores": r"The scores for each client",
    "starting_weights": r"The starting weights count",
    "pretrained_model": r"The pretrained model's own",
    "pretrained_features": r"If the feature network",
    "deployed": r"This ε counts this run alone\. Each node's ledger",
    "attendance": r"Which nodes replied",
    "own_app": r"PrivacyMod guards",
    "one_run": r"This ε counts this run alone, and",
    "own_scores": r"The scores are evaluate_fn's",
    "calibrated": r"dp\.target_epsilon=(?P<target>\S+) against the (?P<adversary>\w+) sets "
    r"dp\.(?P<key>\w+) to (?P<noise>\S+), in place",
    "large_delta": r"dp\.delta=(?P<delta>\S+) is not below 1 in (?P<units>\S+ clients)",
    "coarse_weights": r"The ε that counts on the sum .* does not hold\. (?P<cause>.*)",
    "old_batched": r"The ε stated for this run is too low: fl-dp 0\.1 trained it on engine=batched",
    "old_state": r"One batch gave two losses",
}


def upgraded_result(record: dict[str, Any]) -> dict[str, Any]:
    """A checked `result.json` with its `notes`, among them what was wrong with its guarantee."""
    revision = record["guarantee_revision"]
    if record["notes"] is not None:
        return record | {"notes": list(map(Note.from_json, record["notes"]))}
    # A caveat that is not known may be any limit at all.
    notes = [_note_of(caveat) or Note("unknown") for caveat in record["caveats"]]
    notes += _warnings(record["warnings"])
    faults = []
    if record["privacy"]["public"]["epsilon"]:
        faults = training_faults(revision, record["config"], record["given"])
        faults += _faults_of_account(flattened(record["config"])) if revision == 1 else []
    for stated in (record["privacy"], record["projected_privacy"] or {}):
        for guarantee in stated.values():
            # The number of units was public then too.
            if guarantee["relation"] == "add_remove":
                guarantee["relation"] = "zero_out"
    return record | {
        "notes": [*notes, *faults],
        "warnings": [*record["warnings"], *(f for f in faults if not f.kind.overstates)],
        "config": _config(record["config"]),
    }


def upgraded_checkpoint(contents: dict[str, Any]) -> dict[str, Any]:
    """The contents of format 1 or 2, as those of format 3."""
    warnings = _warnings(contents["warnings"])
    noises = (float(note.values["noise"]) for note in warnings if note.code == "calibrated")
    return contents | {
        "config": _config(contents["config"]),
        "warnings": [note.as_json() for note in warnings],
        "noise": next(noises, None),
    }


def training_faults(
    revision: int, config: Mapping[str, Any], given: Mapping[str, str]
) -> list[Note]:
    """What no new account can mend, in noised rounds that were made under `revision`."""
    settings = flattened(config)
    trust = TRUSTS.get(str(settings.get("dp.trust")))
    # The server sees no single share.
    masked = trust is not None and trust.needs_secure_sum
    own_app = given.get("train_data") == "your Flower app's"
    batched = settings.get("engine") == "batched" and not _by_example(settings)
    faults = {
        "old_batched": revision < 2 and batched,
        "old_low_bits": revision < 3 and settings.get("precision") == "float64" and not masked,
        "old_datasets": revision < 3 and "train_data" in given and not own_app,
    }
    return [Note(code) for code, applies in faults.items() if applies]


def _faults_of_account(settings: Mapping[str, Any]) -> list[Note]:
    """Of revision 1. Resuming restates the account."""
    delta, poisson, by_example = settings.get("dp.delta"), _poisson(settings), _by_example(settings)
    tiny_delta = isinstance(delta, float) and 1e-11 <= delta < 1e-9
    faults = {
        "old_count": settings.get("dp.adaptive.enabled") is True and not poisson,
        "old_tiny_delta": tiny_delta and (poisson or by_example),
        "old_risk": by_example and settings.get("clients.count") != 1,
    }
    return [Note(code) for code, applies in faults.items() if applies]


def _config(stored: dict[str, Any]) -> dict[str, Any]:
    """With what was then the only way, where a key now chooses."""
    data = stored.get("data")
    return stored | {"data": {"stratify": True} | data} if isinstance(data, dict) else stored


def _warnings(sentences: Iterable[str]) -> list[Note]:
    return [_note_of(sentence) or Note("remark", text=sentence) for sentence in sentences]


def _note_of(sentence: str) -> Note | None:
    for code, pattern in _SENTENCES.items():
        if found := re.match(pattern, sentence):
            return Note(code, **found.groupdict())
    return None


def _poisson(settings: Mapping[str, Any]) -> bool:
    sampling = settings.get("clients.sampling")
    trust = TRUSTS.get(str(settings.get("dp.trust")))
    independent = trust is not None and trust.trusts_server and settings.get("dp.bands") == 1
    return sampling == "poisson" or (sampling == "auto" and independent)


def _by_example(settings: Mapping[str, Any]) -> bool:
    mechanism = MECHANISMS.get(str(settings.get("dp.mechanism")))
    return mechanism is not None and mechanism.clips_examples
