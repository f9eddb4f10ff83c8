"""Write the files that a run leaves at its end, whether it finished or not."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from fl_dp.base.atomic import replacing, set_aside
from fl_dp.base.errors import cause_of, warn
from fl_dp.base.hugging_face import is_adapted
from fl_dp.base.machine import device_name
from fl_dp.base.notes import Note
from fl_dp.base.signals import uninterrupted
from fl_dp.experiments.state import RunState
from fl_dp.results.advice import caveats_for, caveats_on_start
from fl_dp.results.checkpoint import save_tensors
from fl_dp.results.folder import (
    ADAPTER,
    ATTENDANCE_CAVEAT,
    CHECKPOINT,
    MODEL,
    RESULT,
    MetricsFile,
    empty_row,
    write_result,
)
from fl_dp.results.handover.recording import edited_weights, write_preparation
from fl_dp.results.outcome import Result
from fl_dp.results.record import client_privacy, run_record
from fl_dp.results.wording import OUTSIDE
from fl_dp.results.written import withdraw_pages, write_report
from fl_dp.training.evaluation import Evaluation, with_calibration
from fl_dp.training.pretrained import adapter_files


def end_early(state: RunState, status: str, error: str | None) -> Result | None:
    """Write the result of the last checkpoint, as what is in memory may be half updated."""
    try:
        with uninterrupted():
            state.restore()
            with suppress(OSError):
                state.save()
        evaluation = Evaluation()
        # The model's own error may be what ended the run, or its slowness.
        with suppress(Exception, KeyboardInterrupt):
            evaluation = with_calibration(state.evaluate(), state.setup.data)
        return conclude(state, status, error, evaluation)
    except Exception as failure:
        if (state.folder / CHECKPOINT).exists():
            warn(f"{RESULT} was not written. {cause_of(failure)}")
        return None


@uninterrupted()
def conclude(state: RunState, status: str, error: str | None, evaluation: Evaluation) -> Result:
    """Write the model, `metrics.csv`, `result.json`, `preparation.json` and the report."""
    setup, folder = state.setup, state.folder
    # For this result only: the checkpoint keeps the round open, to be replayed or charged.
    if lost := state.forfeit_lost_round():
        state.warn(f"Round {lost.request.round} was cut short, and the ε includes it.")
    empty = empty_row(*state.rows, evaluation.scores)
    rows = [empty | row for row in state.rows]
    if rows:
        rows[-1] |= evaluation.scores
    # These may warn, so they come before the record is made.
    for warning in withdraw_pages(folder):
        state.warn(warning)
    state_dict = _write_model(state)
    record = _record(state, status, error, evaluation)
    state.frozen.discard()
    MetricsFile(folder).update(rows)
    write_result(folder, record)
    baseline = state.strategy.conclusions.get("baseline")
    write_preparation(folder, setup.recipe, setup.data, setup.pretrained, baseline)
    if state.config.report:
        write_report(folder)
    return Result(folder, state_dict, rows, record)


def _record(
    state: RunState, status: str, error: str | None, evaluation: Evaluation
) -> dict[str, Any]:
    setup, plan, log, data = state.setup, state.plan, state.strategy.log, state.setup.data
    per_client = dict(evaluation.per_client)
    for name, own in client_privacy(plan, log, data.client_names).items():
        per_client[name] = per_client.get(name, {"examples": 0}) | own
    caveats = [
        *caveats_for(plan, masked=state.masked),
        *caveats_on_start(state.config, plan),
        *data.caveats,
    ]
    if plan.noise and (evaluation.per_client or evaluation.per_group or evaluation.site_comparison):
        caveats.append(OUTSIDE)
    if plan.noise and "sampler" in setup.given:
        caveats.append(Note("own_sampler"))
    if plan.noise and evaluation.personal_scores:
        caveats.append(Note("personal_scores"))
    if state.config.personal.layers:
        caveats.append(Note("personal_layers"))
    optional: dict[str, Any] = {}
    if state.attendance:
        caveats.append(ATTENDANCE_CAVEAT)
        optional["attendance"] = state.attendance
    if setup.deployment:
        optional["deployment"] = setup.deployment
    for purpose, key in (("coefficients", "coefficients"), ("evaluation", "private_scores")):
        if purpose in state.strategy.conclusions:
            optional[key] = state.strategy.conclusions[purpose]
    if setup.pretrained:
        optional["base_model"] = setup.pretrained.as_json()
    return run_record(
        state.config,
        plan,
        log,
        replace(evaluation, per_client=per_client),
        status=status,
        error=error,
        rounds_completed=len(state.rows),
        evaluated_on=data.held_out_name,
        target_names=list(data.target_names),
        target_scale=[list(scale) for scale in data.target_scale],
        caveats=caveats,
        warnings=state.warnings,
        given=setup.given,
        identity=setup.identity,
        device=device_name(setup.recipe.network.device),
        **optional,
    )


def _write_model(state: RunState) -> dict[str, Tensor]:
    """Write `model.pt`, without what a pretrained base has, and any adapter in peft's files."""
    network, pretrained = state.setup.recipe.network, state.setup.pretrained
    tensors, layout = network.state_dict(state.strategy.final_model()), network.whole_layout
    trained = {layout.names[entry] for slot in layout.slots for entry in slot.entries}
    if (whitening := state.setup.preparing.whitening) is not None:
        weight, bias = [*tensors][:2]
        tensors[weight], tensors[bias] = whitening.folded(tensors[weight], tensors[bias])
    if pretrained is not None:
        whole, tensors = tensors, pretrained.own_part(tensors, trained)
        tensors = {
            n: t.to(network.dtype) if t.is_floating_point() else t for n, t in tensors.items()
        }
    for path in edited_weights(state.folder):
        state.warn(f"{path.name} has been changed, and is kept as {set_aside(path).name}.")
    if is_adapted(network.module):
        _write_adapter(state, tensors if pretrained is None else whole | tensors, trained)
    with replacing(state.folder / MODEL) as file:
        save_tensors(tensors, file)
    return tensors


def _write_adapter(state: RunState, tensors: dict[str, Tensor], trained: set[str]) -> None:
    files = adapter_files(state.setup.recipe.network.module, tensors, trained)
    if files is None:
        state.warn(f"Weights outside the adapter were trained, so only {MODEL} has the whole.")
        return
    (state.folder / ADAPTER).mkdir(exist_ok=True)
    for name, content in files.items():
        with replacing(state.folder / ADAPTER / name) as file:
            file.write(content)
