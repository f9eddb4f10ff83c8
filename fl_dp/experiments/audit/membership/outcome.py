"""What the attack found, judged against the run's guarantee, as the record that is saved."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from fl_dp.base.notes import codes
from fl_dp.data.splits import Mask
from fl_dp.experiments.audit.membership.candidates import Candidates
from fl_dp.experiments.audit.membership.scoring import (
    RATES,
    Values,
    fewest_pairs,
    guesses_at,
    interval,
)
from fl_dp.experiments.state import RunState
from fl_dp.privacy.guarantee import Guarantees
from fl_dp.privacy.membership import is_inside, most_found
from fl_dp.results.handover.ended import EndedRun
from fl_dp.results.record import privacy_record, versions

MEMBERSHIP_FORMAT = 1
PLURALS = {"example": "examples", "person": "people", "client": "clients"}

# Below this p-value, members and non-members are taken to differ.
_UNLIKE = 0.001


@dataclass(frozen=True)
class Attack:
    candidates: Candidates
    references: int
    # The run's. A model is seen by the public, so that guarantee is the one that applies.
    guarantees: Guarantees
    # One for each candidate, and higher for a likelier member.
    scores: Values
    # Which of two halves each pair is in.
    halves: Mask
    # The p-value of both sides coming from one distribution.
    likeness: float
    # The rows to which some model gave no finite figure.
    unscored: int

    @property
    def are_members(self) -> Mask:
        return np.arange(len(self.scores)) < self.candidates.pairs

    @property
    def goes_by_client(self) -> bool:
        """Whether the ε lets all candidates of one client be exposed together."""
        public = self.guarantees.public
        return public.loss is not None and is_inside(self.candidates.unit, public.unit)

    def allowed(self, false_positive_rates: Any) -> Values | None:
        return most_found(self.guarantees.public, self.candidates.unit, false_positive_rates)


def membership_record(
    attack: Attack, state: RunState, run: EndedRun, confidence: float
) -> dict[str, Any]:
    """Return the contents of `membership.json`. It names no candidate, and has no one's score."""
    candidates = attack.candidates
    groups = candidates.clients if attack.goes_by_client else np.arange(candidates.pairs)
    rates = [rate for rate in RATES if candidates.pairs >= fewest_pairs(rate)]
    guesses = [guesses_at(rate, attack.scores, attack.halves) for rate in rates]
    # The verdict rests on two limits at each rate, which share its chance of being wrong.
    joint = 1 - (1 - confidence) / len(rates)
    least_found = [interval(each.members, groups, joint)[0] for each in guesses]
    most_false = [interval(each.others, groups, joint)[1] for each in guesses]
    bounds = attack.allowed([rates, most_false])
    verdict = "no_bound"
    if attack.likeness < _UNLIKE:
        verdict = "unlike"
    elif bounds is not None:
        verdict = "exceeded" if (least_found > bounds[1]).any() else "within"
    return {
        "format": MEMBERSHIP_FORMAT,
        "verdict": verdict,
        "unit": candidates.unit,
        "pairs": candidates.pairs,
        "references": attack.references,
        "confidence": confidence,
        "rates": [
            {
                "false_positive_rate": each.rate,
                "false_positives": float(each.others.mean()),
                "false_positives_interval": [*interval(each.others, groups, confidence)],
                "true_positives": float(each.members.mean()),
                "true_positives_interval": [*interval(each.members, groups, confidence)],
                "allowed": None if bounds is None else float(bounds[0, place]),
            }
            for place, each in enumerate(guesses)
        ],
        "auc": float(roc_auc_score(attack.are_members, attack.scores)),
        "likeness": attack.likeness,
        "notes": _notes(attack, state, run, has_bound=bounds is not None),
        **privacy_record(state.plan, attack.guarantees),
        "rounds_completed": len(state.rows),
        "model_sha256": run.preparation and run.preparation.model_sha256,
        "config": run.record["config"],
        "versions": versions(),
    }


def _notes(attack: Attack, state: RunState, run: EndedRun, *, has_bound: bool) -> list[str]:
    public, data = attack.guarantees.public, state.setup.data
    attacked = PLURALS[attack.candidates.unit]
    notes = [
        "These figures come from the data without noise, and lie outside the guarantee. Keep them "
        "as private as the data."
    ]
    if state.setup.recipe.has_personal_models:
        notes.append(
            "The attack is on the global model. The clients' personal models may give away more, "
            "and no ε covers them."
        )
    if has_bound:
        notes.append(
            "The bound is that against the public, who see the models. The server sees more, "
            "which this attack does not use."
        )
    if has_bound and public.relation == "zero_out":
        notes.append(
            "The run's ε compares a member with a zero. A member and a non-member are two such "
            "steps apart, so the bound here is above the risk that the run states."
        )
    if attack.goes_by_client:
        notes.append(
            f"The ε protects whole clients, and the attack is on single {attacked}, which is "
            "weaker. The intervals allow for those of one client being found together. A run with "
            "data.split=clients is attacked client by client."
        )
    if run.noised and not has_bound:
        notes.append(
            f"The ε protects one {public.unit}, and whole {attacked} were held out, so it sets no "
            "bound here. A run with data.split=rows has one."
        )
    was_cut = {"held_out_scores", "stratified_split"} & {*codes(data.caveats)}
    if not (was_cut or state.config.data.validation):
        notes.append(
            "The non-members are a separate test set, and any way in which that differs from the "
            "training data counts as leakage. A run with data.validation draws both from one pool."
        )
    if data.repeated_id and data.persons is None:
        notes.append(
            "A column looks like people's ids, and one person's rows may be on both sides. The "
            "attack and its intervals take them for independent. Set data.person."
        )
    if attack.unscored:
        notes.append(f"{attack.unscored:,} rows had no finite loss, and count as no evidence.")
    if has_bound and any(note.kind.bar for note in run.notes):
        notes.append("The ε does not cover all that this run took from the data: see its caveats.")
    if run.noised and run.seeded:
        notes.append(
            "The run's noise is seeded. This attack does not subtract it, and another could."
        )
    return notes
