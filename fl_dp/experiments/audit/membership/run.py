"""`fl_dp.audit_run` and `fl-dp audit --run`: which members a run's final model gives away."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from fl_dp.base.atomic import expanded
from fl_dp.base.errors import (
    InputError,
    Overflowed,
    RunError,
    check_working_directory,
    naming_lack_of_memory,
)
from fl_dp.base.machine import strict_float32
from fl_dp.base.signals import uninterrupted
from fl_dp.experiments.audit.membership.candidates import Candidates, choose_candidates
from fl_dp.experiments.audit.membership.finished import attackable, restored
from fl_dp.experiments.audit.membership.outcome import Attack, membership_record
from fl_dp.experiments.audit.membership.references import inclusions, losses_of, reference_model
from fl_dp.experiments.audit.membership.report import PAGE, RECORD, files_of
from fl_dp.experiments.audit.membership.scoring import RATES, evidence, fewest_pairs, likeness
from fl_dp.experiments.preparation import Given
from fl_dp.experiments.run import isolated
from fl_dp.experiments.state import RunState
from fl_dp.federation.engines.workers import check_not_in_worker
from fl_dp.privacy.randomness import seeded_generator
from fl_dp.results import written
from fl_dp.results.folder import claimed

_LEAST_REFERENCES, _MOST_REFERENCES = 2, 256
_ELSEWHERE = "name another folder as the output"


@naming_lack_of_memory()
def audit_run(
    run: str | os.PathLike[str],
    *,
    references: int = 8,
    confidence: float = 0.95,
    output: str | os.PathLike[str] | None = None,
    **objects: Any,
) -> dict[str, Any]:
    """Attack a finished run's final model, to tell its training data from its held-out data.

    The figures have no noise and lie outside the guarantee, and a failed attack proves nothing.
    No budget is spent, and the run's own files stay as they are.

    Args:
        run: The run's folder. Any `_target_` that its config names is imported, as on a resume.
        references: How many reference models to train, each of which takes as long as the run did.
            It is an even number.
        confidence: That of the intervals.
        output: The folder for `membership.json` and `membership.html`. By default it is the run's.
        **objects: Those that `fl_dp.run` was given, such as `model` and `train_data`. The model
            must have its starting weights.

    Returns:
        The contents of `membership.json`.

    Raises:
        ValueError: The run cannot be attacked, or its data or objects are not those of training.
        RuntimeError: A reference model failed to train.
    """
    _check(references, confidence)
    if unknown := sorted(objects.keys() - vars(Given()).keys()):
        raise InputError(f"{unknown[0]}= is not one of the objects that fl_dp.run takes.")
    with isolated():
        check_not_in_worker()
        check_working_directory()
        folder, given = expanded(run).absolute(), Given(**objects)
        output = folder if output is None else expanded(output).absolute()
        ended = attackable(folder, given)
        state = restored(folder, ended, given)
        candidates = _candidates(state)
        with _held(output):
            attack = _attack(state, candidates, references)
            record = membership_record(attack, state, ended, confidence)
            files = files_of(attack, record)
            with uninterrupted():
                written.write(output, files, _ELSEWHERE)
    return record


def _check(references: int, confidence: float) -> None:
    if references not in range(_LEAST_REFERENCES, _MOST_REFERENCES + 1, 2):
        raise InputError(
            f"references={references!r} is not valid. It must be an even number from "
            f"{_LEAST_REFERENCES} to {_MOST_REFERENCES}, since each candidate is in half of them."
        )
    if not (isinstance(confidence, float) and 0.5 <= confidence < 1):
        raise InputError(
            f"confidence={confidence!r} is not valid. It must be at least 0.5 and below 1."
        )


@contextmanager
def _held(output: Path) -> Iterator[None]:
    """Lock the folder, and refuse now what could not be written after the wait."""
    # As for an app of the user's own, a refusal must not name `hydra.run.dir`.
    with claimed(output, resuming=True, own_app=True):
        written.check_free(output, (RECORD, PAGE), _ELSEWHERE)
        yield


def _candidates(state: RunState) -> Candidates:
    # The ε of Poisson cohorts counts on not knowing who took part.
    took_part = (state.strategy.log.releases > 0) | state.plan.sampler.poisson | state.config.is_glm
    found = choose_candidates(state.setup, took_part, seeded_generator(0, "candidates"))
    if found.pairs < (fewest := fewest_pairs(max(RATES))):
        raise InputError(
            f"The attack needs {fewest} pairs of a training {found.unit} and a held-out one like "
            f"it, and {state.folder} has {found.pairs}. Train it again with more held out, by "
            "data.test_fraction or data.validation. A test set must name its sites and people as "
            "the training data does."
        )
    return found


def _attack(state: RunState, candidates: Candidates, references: int) -> Attack:
    network, examples = state.setup.recipe.network, candidates.pool[candidates.rows]
    generator = seeded_generator(state.config.seed, "reference models")
    included, losses = inclusions(candidates.pairs, int(references), generator), []
    console = Console(stderr=True)
    with strict_float32(network.device):
        target = losses_of(network, state.strategy.final_model(), examples)
        if len(np.unique(target[np.isfinite(target)])) < 2:
            raise InputError(
                "The attack needs each example's own loss, and this model and task give all the "
                "same one, or none that is finite."
            )
        quiet = not console.is_interactive
        for own in track(included, "References", console=console, transient=True, disable=quiet):
            seed = int(generator.integers(2**63))
            try:
                model = reference_model(candidates, own, len(state.rows), seed)
            except Overflowed as error:
                raise RunError(f"A reference model diverged. {error}") from error
            losses.append(losses_of(network, model, examples))
    of_rows = candidates.of_rows[candidates.rows]
    found = np.array(losses)
    return Attack(
        candidates,
        references=len(included),
        guarantees=state.plan.spent(state.strategy.log),
        scores=np.bincount(of_rows, evidence(target, found)).astype(np.float64),
        halves=generator.permutation(candidates.pairs) % 2 == 0,
        likeness=likeness(found, included[:, of_rows], of_rows),
        unscored=int((~np.isfinite([target, *losses]).all(axis=0)).sum()),
    )
