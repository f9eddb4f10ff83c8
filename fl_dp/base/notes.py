"""What a run tells its user, as data. Code decides by a note's code, and never by its wording.

Results and checkpoints store each code with its values, so neither may be renamed.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self


@dataclass(frozen=True)
class Kind:
    """The wording and the consequences of all notes with one code."""

    # A format string, which takes the note's values.
    text: str
    # What a statement lists as outside the guarantee. It has no values, which may be private.
    limit: str | None = None
    # Why the model must not be exported, and the way out.
    bar: str | None = None
    # What a statement asks its reader to read first, though the guarantee stands.
    caution: str | None = None
    # Whether `preparation.json` then holds what was taken from the data.
    in_preparation: bool = False
    # Whether the run's stated guarantee is too strong, which a report says first.
    overstates: bool = False


def _fault(text: str, *, certain: bool = True) -> Kind:
    return Kind(text, bar=text, overstates=certain)


PUBLIC_SIZES = (
    "Which sites took part, and how many records or people each has. These count as public. This "
    "page gives no size, sampling rate or number of steps, but each ε depends on them."
)
_SCALING = (
    "The figures that scale the data were computed from it without noise. They can give away a "
    "record's exact value."
)
NO_WHOLE_MODEL = (
    "Its personal layers stayed with the clients, so the global model cannot predict. Its "
    "model.pt has the shared layers, and can start another run as finetune.weights."
)
_OWN_SAMPLER = (
    "A rule of the trainers' own chose each round's clients. The guarantee holds only if that "
    "choice followed from no client's data."
)
_OLD_MASKS = (
    "Rounds before fl-dp 0.3 were masked by Flower's SecAgg+, whose keys a server can search. "
    "The ε against the server holds only if it did not."
)
_LABELS = "The set of labels was read from the data, so a rare one can betray its owner."
_HOLDS = "Its preparation holds {} from the data, which the ε does not cover. Train it again with "
_SCHEMA = "a schema of public facts as data.schema, which `fl-dp schema` drafts"
_PRIVATELY = "data.prepare=private, or with "
_RESCALE = (
    _HOLDS.format("means and deviations")
    + f"{_PRIVATELY}data.normalize=false, on values that you scaled by public figures. For a "
    f"table, you can also use {_SCHEMA}."
)
_NAME_THE_TASK = (
    "Its task was inferred from the training labels, which the ε does not cover. Train it again "
    "with task=classification, task=regression or task=multilabel."
)
_ABOUT_DATA = {
    "scaled_inputs": Kind(
        "The inputs were scaled by a mean and deviation taken from the data, outside the "
        "guarantee.",
        _SCALING,
        bar=_RESCALE,
        in_preparation=True,
    ),
    "scaled_targets": Kind(
        "The targets were scaled by a mean and deviation taken from the data, outside the "
        "guarantee.",
        _SCALING,
        bar=_RESCALE,
        in_preparation=True,
    ),
    "filled": Kind(
        "Missing numbers are filled with a mean taken from the data, outside the guarantee.",
        "The means that fill in missing values were computed from the data without noise.",
        bar=_HOLDS.format("the means that fill gaps") + f"{_PRIVATELY}{_SCHEMA}.",
        in_preparation=True,
    ),
    "draft_schema": Kind(
        "The schema is a draft, whose ranges, categories and classes were taken from the data, "
        "outside the guarantee.",
        "The schema is a draft, whose ranges, categories and classes were read from the data.",
        bar="Its schema is a draft, whose values came from the data. Replace them with public "
        "ones, delete the line `draft: true`, and train it again.",
        in_preparation=True,
    ),
    # Whether it bars export depends on the mechanism and the partition: see `handover/ended.py`.
    "dropped_rows": Kind(
        "Rows with {lack} were dropped, outside the guarantee: a client's number of examples, "
        "which the guarantee does not hide, then follows their values."
    ),
    "found_categories": Kind(
        "The categories of each column were taken from the data, outside the guarantee.",
        "The columns' categories were read from the data, so a rare one can betray its owner.",
        bar=_HOLDS.format("categories") + f"{_PRIVATELY}{_SCHEMA}.",
        in_preparation=True,
    ),
    "found_labels": Kind(
        "The set of labels was taken from the data, outside the guarantee.",
        _LABELS,
        bar=_HOLDS.format("the set of labels")
        + "their names or their number as data.classes. A table of features, arrays and images can "
        "have them found by data.prepare=private.",
        in_preparation=True,
    ),
    "counted_classes": Kind(
        "The number of classes was taken from the data, outside the guarantee.",
        _LABELS,
        bar=_HOLDS.format("the number of classes") + "that number as data.classes.",
        in_preparation=True,
    ),
    "image_form": Kind(
        "The {taken} of the images came from the data, outside the guarantee: one image in colour "
        "gives the model three channels.",
        "The form of the images, and so the model's shape, was read from the data.",
        bar=_HOLDS.format("the images' form")
        + f"{_PRIVATELY}data.channels=1 or data.channels=3, and data.image_size if their sizes "
        "differ.",
        in_preparation=True,
    ),
    "whole_inputs": Kind(
        "The inputs were found to be whole numbers, outside the guarantee: one fraction would "
        "make floats of them all.",
        "The type of the inputs was read from the data.",
        bar=_HOLDS.format("the inputs' type") + "the same examples in an .npz file.",
        in_preparation=True,
    ),
    "found_form": Kind(
        "Single records had a say in which columns there are, how all are spelled or in which "
        "order they come, outside the guarantee.",
        "The columns, their spelling or the order of the rows followed from the data.",
        bar="Single records had a say in how all were read, as when JSON records differ in their "
        "keys or kinds of value, or Parquet's folders are named by a column other than "
        "data.client. Train it again on the same table as one CSV file with a header.",
        in_preparation=True,
    ),
    "inferred_task": Kind(
        "The task, and so the loss, was inferred from the labels' values, outside the guarantee: "
        "one label can change it for every client. Set task= to fix it beforehand.",
        "The kind of task was inferred from the labels.",
        bar=_NAME_THE_TASK,
        in_preparation=True,
    ),
    "inferred_scores": Kind(
        "The task, which says how the model's outputs are read, was inferred from the labels' "
        "values, outside the guarantee. Set task= to fix it beforehand.",
        "The kind of task was inferred from the labels.",
        bar=_NAME_THE_TASK,
        in_preparation=True,
    ),
    "settled_by_few": Kind(
        "A few held-out examples settled how the model's outputs are read or which of its values "
        "get noise, and others did not confirm it. That lies outside the guarantee. Give a public "
        "test set.",
        "A few records settled how the model is trained, and the model can show that.",
        bar="A few held-out examples settled how it is trained, which the ε does not cover. Train "
        "it again with a public test set, as test_data or data.test_path.",
    ),
    "private_preparation": Kind(
        "What no schema gives of the inputs' ranges, scaling and categories, and of the classes, "
        "came from noised statistics. The ε includes them."
    ),
    "held_out_scores": Kind(
        "The scores on the {held_out} split have no noise, and lie outside the guarantee."
    ),
    "ordered_by_class": Kind(
        "The images' order follows their classes, outside the guarantee: one label can move other "
        "images between clients.",
        "The images were put in order by their classes, so one label can move others between "
        "clients.",
        bar="Its images were put in order by their classes, so one label could move others "
        "between clients. Train it again with data.stratify=false, and no more clients than the "
        "training images have different file names.",
    ),
    "stratified_split": Kind(
        "The {held_out} split was taken from the data, so one label or row can move many others "
        "in or out of training. The ε stated for this run may be many times too low.",
        "The records held out for scoring were chosen by looking at the data, so one record can "
        "change which others were trained on.",
        bar="Its split looked at the data, so its ε may be many times too low. Train it again "
        "with data.stratify=false.",
        overstates=True,
    ),
    "partition_by_label": Kind(
        "partition={partition} divided the examples by their labels, outside the guarantee: one "
        "label can move many examples to other clients.",
        "The records were divided among clients by their labels, so one record can move others "
        "between clients.",
        bar="Its examples were divided among clients by their labels, so one label could move "
        "many others. Train it again with partition=iid.",
    ),
    "partition_by_number": Kind(
        "The division among clients follows the number of examples, which the guarantee does not "
        "hide.",
        "The number of records counts as public: the division among clients follows it, and the ε "
        "may too.",
    ),
    "found_clients": Kind(
        "The set of clients was taken from the data, and the guarantee does not hide it.",
        "The list of clients was read from the data, and the ε may follow their number.",
    ),
}

# A statement says each of these anyway, or from the config.
_ABOUT_THE_RUN = {
    "seeded_noise": Kind(
        "The noise is seeded: anyone with this config, or with two runs that share its seed, can "
        "subtract it. Leave out dp.secure_rng=false for a model that you will release."
    ),
    "own_noise": Kind(
        "The privacy loss is your own claim: {name} states it, and fl-dp only adds it up. "
        "`fl-dp audit` can refute it, and cannot prove it."
    ),
    "projected": Kind(
        "The projected guarantee is that of the deployment, and this model does not have it. The "
        "scores carry over only if the real clients are like the simulated ones."
    ),
    "simulated_masks": Kind(
        "Secure aggregation was simulated. The ε against the server holds only for a server that "
        "sees nothing but the sum, as under engine=flower.",
        caution="Secure aggregation was simulated. The ε against the server holds only for one "
        "that sees nothing but the sum, which this run did not enforce.",
    ),
    "old_masks": Kind(_OLD_MASKS, _OLD_MASKS),
    "public_sizes": Kind(
        "Each client's number of examples sets its sampling rate and its steps. It was taken from "
        "the data and is treated as public, so the guarantee does not hide the sizes."
    ),
    "described_sizes": Kind(
        "How many rows or people each site holds counts as public, and is not hidden.",
        PUBLIC_SIZES,
    ),
    "diagnostics": Kind("The diagnostics {names} in metrics.csv lie outside the guarantee."),
    "site_scores": Kind(
        "The scores for each client or group, and any models trained alone or on pooled data, come "
        "from the data without noise, and lie outside the guarantee."
    ),
    "own_sampler": Kind(_OWN_SAMPLER, caution=_OWN_SAMPLER),
    "personal_scores": Kind(
        "The personal models and their scores lie outside the guarantee, which is for what the "
        "clients release."
    ),
    "personal_layers": Kind(
        "The global model has the personal layers as they began, so its own scores say little.",
        bar=NO_WHOLE_MODEL,
    ),
    "starting_weights": Kind(
        "The starting weights count as public. If this data made them, the ε of that run comes on "
        "top of this one."
    ),
    "pretrained_model": Kind(
        "The pretrained model's own training data lies outside the guarantee."
    ),
    "pretrained_features": Kind(
        "If the feature network was pretrained, its own training data lies outside the guarantee."
    ),
    "deployed": Kind(
        "This ε counts this run alone. Each node's ledger has what it has spent in all."
    ),
    "attendance": Kind(
        "Which nodes replied in each round, and why others did not, lies outside the guarantee."
    ),
    "own_reading": Kind(
        "Each example of your Dataset must follow from its own record. Mixing in other rows, or "
        "scaling by figures of them all, lies outside the guarantee.",
        "The trainers' own code made the examples. The ε takes each to follow from its own record.",
    ),
    "own_app": Kind(
        "PrivacyMod guards the messages that pass through it. Any other handler of the app, and "
        "whatever the train handler logs, stores or sends by itself, is outside the guarantee.",
        "Other handlers of the Flower app, and whatever its training code logs, stores or sends.",
    ),
    "one_run": Kind("This ε counts this run alone, and takes the initial weights for public."),
    "own_scores": Kind(
        "The scores are evaluate_fn's, and outside the guarantee if its data is private."
    ),
}

_WARNINGS = {
    # Advice on which nothing is decided.
    "remark": Kind("{text}"),
    "idle": Kind("{setting} has no effect: {reason}"),
    # How the plan came about. It is printed with the plan, and is no warning.
    "planning": Kind("{text}"),
    # Only runs of earlier versions have it.
    "calibrated": Kind(
        "dp.target_epsilon={target} against the {adversary} sets dp.{key} to {noise}, in place of "
        "any configured value."
    ),
    "large_delta": Kind(
        "dp.delta={delta} is not below 1 in {units}, so it allows some of them to be exposed "
        "outright. Lower it."
    ),
    "all_failed": Kind(
        "In some rounds every gradient or update failed, so the model learnt nothing from them: "
        "{cause}. Check the data and the loss, or lower train.lr."
    ),
    "not_finite": Kind(
        "Training gave NaN or infinity, and those contributions counted as zero. Check the data, "
        "or lower train.lr."
    ),
    "ended_worse": Kind(
        "The {figure} ended at {ended}, above the {began} at which it began. Lower {causes} or "
        "server.lr."
    ),
    "stopped_early": Kind(
        "on_round stopped the run after round {round}. If it went by scores or diagnostics of "
        "private rows, that is tuning, and lies outside the guarantee.",
        "When training stopped, which the trainers' own code chose. Stopping on scores of private "
        "records is tuning.",
        caution="Training was stopped early, and the ε is what it had spent. If scores of private "
        "records chose that moment, it is tuning, which the ε does not cover.",
    ),
    "shared_state": Kind(
        "Your code wrote to {names}, which all clients share, on real data and not in its trial. "
        "If it reads that too, one unit's data reaches another and the ε does not hold.",
        bar="Its code wrote to a global or a class attribute, which may have carried one unit's "
        "data to another. Keep state in an attribute of the object, log with `logging`, and train "
        "it again.",
    ),
    "coarse_weights": Kind(
        "The ε that counts on the sum of the clients' noise does not hold. {cause}",
        bar="Its weights are too coarse to hold each client's noise, so the ε does not hold. "
        "Train it again with precision=float64.",
    ),
}

_RESTATE = "`fl-dp resume=FOLDER` restates it."
_AGAIN = "Its accuracy stands. Do not release its model: run it again."
_OLD_WRITES = (
    "fl-dp 0.1 trained this run. It overstated the guarantee of a model that writes to its inputs "
    "or keeps data in a plain attribute, which a result cannot show."
)
# Of earlier versions. `results/upgrades.py` says which runs have each.
_FAULTS = {
    "old_batched": _fault(
        "The ε stated for this run is too low: fl-dp 0.1 trained it on engine=batched, where one "
        f"client could change how the others were clipped. {_AGAIN}"
    ),
    "old_writes": Kind(_OLD_WRITES, caution=_OLD_WRITES),
    "old_count": _fault(
        "The ε stated for this run is too low: fl-dp 0.1 paid too little for the count of "
        f"dp.adaptive on cyclic cohorts. {_RESTATE}"
    ),
    "old_tiny_delta": _fault(
        "The ε stated for this run may be too low by a fraction of a percent: fl-dp 0.1 did not "
        f"allow for rounding at so small a δ. {_RESTATE}"
    ),
    "old_risk": _fault(
        "This run's ε stands, but its risk is understated if its clients differ in size: fl-dp 0.1 "
        f"gave only that of the client with the worst ε. {_RESTATE}"
    ),
    "old_state": _fault(
        "The ε stated for this run is too low: its model, task or loss kept state, such as a "
        f"generator, which fl-dp before 0.3 passed from one client or example to the next. {_AGAIN}"
    ),
    "old_low_bits": _fault(
        "The ε stated for this run is too low: before fl-dp 0.3, the low bits of a release in "
        f"float64 could show the update. {_AGAIN}"
    ),
    "old_datasets": _fault(
        "fl-dp before 0.3 trained this run on Datasets that its clients or examples may have "
        "shared. If reading one changed it, as with a generator of its own, the stated ε is too "
        "low, and the result cannot show whether it did. If they are tensors or lists, resume "
        "it with the same ones. Otherwise run it again.",
        certain=False,
    ),
}

_FURTHER_LIMIT = (
    "The run noted a further limit, whose wording may hold private details. Ask those who ran it "
    "for the caveats of its result."
)
_UNKNOWN = Kind(
    "This fl-dp does not know one of the run's notes.",
    _FURTHER_LIMIT,
    bar="It has a note that this fl-dp does not know, and that may bear on the guarantee. Upgrade "
    "fl-dp.",
    in_preparation=True,
)
KINDS = _ABOUT_DATA | _ABOUT_THE_RUN | _WARNINGS | _FAULTS


class Note(str):
    """The sentence of `code`, filled in with `values`, which must suit JSON."""

    code: str
    values: dict[str, Any]

    def __new__(cls, code: str, /, **values: Any) -> Self:
        note = super().__new__(cls, KINDS.get(code, _UNKNOWN).text.format(**values))
        note.code, note.values = code, values
        return note

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Note, self.code, **self.values), ()

    @property
    def kind(self) -> Kind:
        return KINDS.get(self.code, _UNKNOWN)

    def as_json(self) -> dict[str, Any]:
        return {"code": self.code, "values": self.values}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["code"], **stored["values"])


def as_note(warning: str) -> Note:
    """Return `warning` as a note. A plain sentence becomes a remark."""
    return warning if isinstance(warning, Note) else Note("remark", text=warning)


def codes(notes: Iterable[str]) -> set[str]:
    return {as_note(note).code for note in notes}
