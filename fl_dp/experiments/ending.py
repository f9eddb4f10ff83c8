"""The files that a run leaves at its end."""

from contextlib import suppress
from dataclasses import asdict, replace

from torch import Tensor

from fl_dp.base.atomic import replacing, set_aside
from fl_dp.base.errors import cause_of, warn
from fl_dp.base.hugging_face import is_adapted
from fl_dp.base.machine import device_name
from fl_dp.base.notes import notes_record
from fl_dp.base.signals import uninterrupted
from fl_dp.experiments.state import RunState
from fl_dp.results import checkpoint as tensor_files
from fl_dp.results.advice import caveats_for, caveats_on_start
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
from fl_dp.results.record import client_privacy, privacy_record, projection_record, versions
from fl_dp.results.scores import STANDING_SCORES
from fl_dp.results.wording import OUTSIDE
from fl_dp.results.written import withdraw_pages, write_report
from fl_dp.training.evaluation import Evaluation
from fl_dp.training.pretrained.lora import adapter_files


def end_early(state: RunState, status: str, error: str | None) -> Result | None:
    """Ends from the checkpoint, because what is in memory may be half updated."""
    try:
        with uninterrupted():
            state.restore()
            with suppress(OSError):
                state.save()
        evaluation = Evaluation()
        # The model's own error may be what ended the run, or its slowness.
        with suppress(Exception, KeyboardInterrupt):
            evaluation = state.evaluate()
        return conclude(state, status, error, evaluation)
    except Exception as failure:
        if (state.folder / CHECKPOINT).exists():
            warn(f"{RESULT} was not written. {cause_of(failure)}")
        return None


@uninterrupted()
def conclude(state: RunState, status: str, error: str | None, evaluation: Evaluation) -> Result:
    setup, plan, folder = state.setup, state.plan, state.folder
    # For this result only: the checkpoint keeps the round open, to be replayed or charged.
    if lost := state.forfeit_lost_round():
        state.warn(f"Round {lost.request.round} was cut short, and the ε includes it.")
    empty = empty_row(*state.rows, evaluation.scores)
    rows = [empty | row for row in state.rows]
    if rows:
        rows[-1] |= evaluation.scores
    per_client = dict(evaluation.per_client)
    for name, own in client_privacy(plan, state.strategy.log, setup.data.client_names).items():
        per_client[name] = per_client.get(name, {"examples": 0}) | own
    scored_apart = evaluation.per_client or evaluation.per_group or evaluation.site_comparison
    outside = [OUTSIDE] if plan.noise and scored_apart else []
    outside += [ATTENDANCE_CAVEAT] * bool(state.attendance)
    caveats = [
        *caveats_for(plan, masked=state.masked),
        *caveats_on_start(state.config, plan),
        *setup.data.caveats,
        *outside,
    ]
    # These may warn, so they come before the notes are recorded.
    for warning in withdraw_pages(folder):
        state.warn(warning)
    state_dict = _write_model(state)
    record = {
        "status": status,
        "error": error,
        "rounds_completed": len(state.rows),
        "evaluated_on": setup.data.held_out_name,
        **{name: evaluation.scores.get(name) for name in STANDING_SCORES},
        **asdict(evaluation),
        "per_client": per_client,
        "target_names": list(setup.data.target_names),
        "target_scale": [list(scale) for scale in setup.data.target_scale],
        **privacy_record(plan, plan.spent(state.strategy.log)),
        "planned_privacy": plan.planned().as_json(),
        **projection_record(plan, len(state.rows)),
        **notes_record(caveats, state.warnings),
        **({"attendance": state.attendance} if state.attendance else {}),
        "given": setup.given,
        "identity": setup.identity,
        **({"base_model": setup.pretrained.as_json()} if setup.pretrained else {}),
        "config": asdict(replace(state.config, resume=None)),
        "device": device_name(setup.recipe.network.device),
        "versions": versions(),
    }
    state.discard_frozen()
    MetricsFile(folder).update(rows)
    write_result(folder, record)
    write_preparation(folder, setup.recipe, setup.data, setup.pretrained)
    if state.config.report:
        write_report(folder)
    return Result(folder, state_dict, rows, record)


def _write_model(state: RunState) -> dict[str, Tensor]:
    """A pretrained model's holds only what its base lacks. An adapter is also written for peft."""
    network, pretrained = state.setup.recipe.network, state.setup.pretrained
    tensors, layout = network.state_dict(state.strategy.final_model()), network.whole_layout
    trained = {layout.names[entry] for slot in layout.slots for entry in slot.entries}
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
        tensor_files.save(tensors, file)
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
