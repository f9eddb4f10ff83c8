"""Rebuild a finished run, with its data and its final model, or say why it cannot be attacked."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fl_dp.base.config.schema import Config, validated
from fl_dp.base.errors import InputError, NotTheSameRun
from fl_dp.experiments.preparation import Given, prepare
from fl_dp.experiments.state import RunState
from fl_dp.results.checkpoint import Checkpoint
from fl_dp.results.folder import CHECKPOINT
from fl_dp.results.handover.ended import EndedRun, read_ended
from fl_dp.results.report.reading import COMPLETE


def attackable(folder: Path, given: Given) -> EndedRun:
    """Read the run's result, and refuse what that alone rules out."""
    run = read_ended(folder)
    if run.deployed or run.noted("own_app"):
        raise InputError(
            f"{folder} was trained on Flower's nodes, and the attack needs the examples that they "
            "hold. Simulate the same settings on data that you have, and audit that run."
        )
    if (status := run.record["status"]) not in COMPLETE:
        raise InputError(
            f"The run in {folder} has the status {status}, and so no final model. Finish it with "
            f"resume={folder}."
        )
    if not (folder / CHECKPOINT).is_file():
        raise InputError(f"The attack rebuilds the run from {folder / CHECKPOINT}. Restore that.")
    if run.record["evaluated_on"] == "training":
        raise InputError(
            f"{folder} held no examples out, so the attack has no non-members. Train it again with "
            "data.test_fraction=0.2."
        )
    if run.settings.get("personal.layers"):
        raise InputError(
            f"{folder} has personal.layers, which stayed with the clients, so its global model "
            "cannot score an example."
        )
    if (roles := run.record["given"].keys()) != given.names().keys():
        arguments = "".join(f", {role}=..." for role in roles)
        origin = "objects that were given in Python" if roles else "no object from Python"
        raise InputError(
            f"{folder} was trained with {origin}, and the attack needs the same. Call "
            f"fl_dp.audit_run({str(folder)!r}{arguments})."
        )
    return run


def restored(folder: Path, run: EndedRun, given: Given) -> RunState:
    """Prepare the run as a resume would, which asks no query again and writes nothing."""
    try:
        config = validated(Config, Checkpoint.load(folder).config)
        state = RunState(prepare(replace(config, resume=str(folder)), given), folder)
    except NotTheSameRun:
        raise InputError(
            f"The data, the model or another object is not what {folder} was trained with, so "
            "nobody can say who its members are. Restore the same ones."
        ) from None
    except InputError as error:
        raise InputError(
            f"The attack reads the run's data again, with paths from the working directory, and "
            f"cannot rebuild {folder}: {str(error).removeprefix('resume: ')}"
        ) from error
    if len(state.rows) != run.record["rounds_completed"]:
        raise InputError(f"{folder} has gone on since its result. Finish it with resume={folder}.")
    start, end = state.setup.recipe.network.initial, state.strategy.final_model()
    if all(map(np.array_equal, start, end)):
        remedy = " Give model= as it was before training." * (given.model is not None)
        raise InputError(
            f"The final weights of {folder} are the starting ones, so there is nothing to "
            f"attack.{remedy}"
        )
    return state
