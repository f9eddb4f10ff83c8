"""Play the rounds of a run, and save, evaluate and show each one."""

import shutil
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

from rich.filesize import decimal

from fl_dp.base.errors import InputError, RunError, cause_of, is_out_of_memory
from fl_dp.base.machine import free_memory, strict_float32
from fl_dp.base.notes import Note
from fl_dp.base.terminal import escaping_output
from fl_dp.experiments.conclusions import ask_closing_queries
from fl_dp.experiments.ending import conclude, end_early
from fl_dp.experiments.preparation import Setup
from fl_dp.experiments.state import RunState
from fl_dp.federation.engines.base import Engine, attending
from fl_dp.federation.loop import play_rounds
from fl_dp.federation.recipe import Recipe
from fl_dp.federation.round import Round
from fl_dp.federation.steps import for_rounds
from fl_dp.privacy.clipping import Diagnostics
from fl_dp.results.advice import noise_advice, warnings_for
from fl_dp.results.folder import CHECKPOINT, RESULT, MetricsFile, Row, empty_row
from fl_dp.results.outcome import Result
from fl_dp.results.progress import announce, progress
from fl_dp.results.record import round_row
from fl_dp.results.written import check_report_is_free, withdraw_pages
from fl_dp.training.evaluation import Evaluation

_FLOAT64_BYTES = 8

OnRound = Callable[[Row], object]


class Stop(Exception):
    """Raise it in `on_round` to end the run as `finished`, with the ε spent so far.

    Stopping on scores of private rows is tuning, which the ε does not cover. `resume` goes on to
    the run's `rounds`.
    """


class Run:
    """One run in its folder. Nothing of a round is shown or written before its checkpoint is."""

    def __init__(self, setup: Setup, folder: Path) -> None:
        check_room(setup.recipe, folder)
        if setup.recipe.config.report:
            check_report_is_free(folder)
        self._state = RunState(setup, folder)
        # Of the model as the latest round left it, if that was evaluated.
        self._latest: Evaluation | None = None

    @escaping_output()
    def train(self, engine: AbstractContextManager[Engine], on_round: OnRound | None) -> Result:
        """Play the rounds that are left. Even if that raises, write a result if the disk allows."""
        state = self._state
        try:
            state.save()
            # A resumed run has had it, and can change nothing.
            advice = [] if state.config.resume else noise_advice(state.config, state.plan)
            for warning in (*state.setup.warnings, *warnings_for(state.plan), *advice):
                state.warn(warning)
            announce(state.plan)
            with strict_float32(state.setup.recipe.network.device), engine as opened:
                state.masked = opened.masks_shares
                status = self._rounds(opened, on_round)
                if status == "finished":
                    self._close(opened)
            state.save()
            evaluation = state.final_evaluation(self._latest)
        except KeyboardInterrupt:
            if result := end_early(state, "interrupted", None):
                print(result)
            raise
        except Exception as error:
            _free_memory_held_by(error)
            end_early(state, "failed", cause_of(error))
            if isinstance(error, InputError | RunError):
                raise
            raise self._failure(error) from error
        try:
            return conclude(state, status, None, evaluation)
        except Exception as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> RunError:
        folder = self._state.folder
        if isinstance(error, OSError) and (folder / CHECKPOINT).exists():
            return RunError(f"{cause_of(error)}. Mend that, and go on with resume={folder}")
        return RunError(cause_of(error))

    def _rounds(self, engine: Engine, on_round: OnRound | None) -> str:
        state = self._state
        config, strategy, metrics = state.config, state.strategy, MetricsFile(state.folder)
        # Rows with no scores have their columns too.
        empty = empty_row(*state.rows, dict.fromkeys(state.setup.score_names))
        if len(state.rows) < config.rounds:
            self._before_rounds()

        def present(current: Round) -> list[int]:
            state.exposed = current.request.round
            return attending(config, current)

        numbers = range(len(state.rows) + 1, config.rounds + 1)
        watching = partial(state.setup.watch.reporting_to, state.warn)
        engine = for_rounds(engine, state.setup.clients)
        rounds = play_rounds(strategy, engine, state.client_states, numbers, present, watching)
        with progress(len(state.rows), config.rounds) as show:
            for current, diagnostics in rounds:
                number = current.request.round
                with strategy.few_threads():
                    row = self._row(current, diagnostics)
                row["seconds"] = time.perf_counter() - current.began
                self._latest = state.evaluate() if self._evaluates(number) else None
                scores = self._latest.scores if self._latest else {}
                empty = empty_row(empty, scores)
                row = empty | row | scores
                state.rows.append(row)
                with strategy.few_threads():
                    state.save(going_on=True)
                metrics.update(state.rows)
                self._warn_about(current, diagnostics)
                show(row, scores)
                try:
                    if on_round is not None:
                        on_round(dict(row))
                except Stop:
                    if state.plan.noise and number < config.rounds:
                        state.warn(Note("stopped_early", round=number))
                    return "finished"
        return "finished" if len(state.rows) >= config.rounds else "budget_exhausted"

    def _close(self, engine: Engine) -> None:
        state = self._state
        strategy, paid = state.strategy, state.strategy.log.queries

        def charged() -> None:
            self._withdraw_result()
            spent = state.plan.spent(strategy.log)
            for adversary in ("server", "public") if state.rows else ():
                state.rows[-1][f"epsilon_{adversary}"] = spent.as_json()[adversary]["epsilon"]
            state.save()

        states = state.client_states
        for warning in ask_closing_queries(state.setup, strategy, engine, states, charged):
            state.warn(warning)
        if strategy.log.queries > paid:
            self._latest = None

    def _withdraw_result(self) -> None:
        """After a kill, these would state an earlier, lower ε."""
        (self._state.folder / RESULT).unlink(missing_ok=True)
        for warning in withdraw_pages(self._state.folder):
            self._state.warn(warning)

    def _evaluates(self, number: int) -> bool:
        config = self._state.config
        return number % config.eval_every == 0 or number == config.rounds

    def _before_rounds(self) -> None:
        state = self._state
        if not state.rows:
            # It serves only a warning, and an evaluation that fails will do so again.
            with suppress(Exception):
                state.initial_loss = state.watched_loss()
        state.warnings = [note for note in state.warnings if note.code != "stopped_early"]
        self._withdraw_result()
        # Old noise must meet the same update, so a round that cannot be replayed stays spent.
        if not state.can_replay_lost_round() and (lost := state.forfeit_lost_round()):
            state.rows.append(self._row(lost, Diagnostics()))
            state.warn(f"Round {len(state.rows)} was cut short. It is charged, and not redone.")
        state.save(going_on=True)

    def _row(self, ended: Round, diagnostics: Diagnostics) -> Row:
        return round_row(self._state.plan, self._state.strategy.log, ended, diagnostics)

    def _warn_about(self, ended: Round, diagnostics: Diagnostics) -> None:
        state = self._state
        if diagnostics.non_finite and not diagnostics.norms:
            cause = diagnostics.example_error or "training gave NaN or infinity"
            state.warn(Note("all_failed", cause=cause))
        elif diagnostics.example_error:
            state.warn(f"An example's gradient counted as zero: {diagnostics.example_error}")
        elif diagnostics.non_finite:
            state.warn(Note("not_finite"))
        if ended.aborted and ended.cohort and state.plan.min_replies > 1:
            state.warn(
                f"Rounds with fewer than {state.plan.min_replies} replies were aborted, and left "
                "the model as it was."
            )


def check_room(recipe: Recipe, folder: Path) -> None:
    """Refuse correlated noise whose history alone would not fit in memory or on disk."""
    plan = recipe.plan
    vectors = plan.distribution.vectors_kept(plan.rounds) if plan.noise else 0
    if not vectors:
        return
    each = _FLOAT64_BYTES * sum(recipe.network.layout.sizes)
    remedy = "Use" if plan.dp.buffered else "Lower dp.bands, use dp.correlation=blt or"
    # A checkpoint stays until the next is whole.
    places = (("memory", 1, free_memory()), (f"disk in {folder}", 2, _free_disk(folder)))
    for place, copies, free in places:
        if (needed := copies * vectors * each) > free:
            raise InputError(
                f"{plan.dp.correlated_by} needs {decimal(needed)} of {place} for {vectors:,} "
                f"vectors of past noise, and {decimal(free)} is free. {remedy} a smaller model, or "
                "make room."
            )


def _free_disk(folder: Path) -> int:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    checkpoint = folder / CHECKPOINT
    replaced = checkpoint.stat().st_size if checkpoint.exists() else 0
    return shutil.disk_usage(existing).free + replaced


def _free_memory_held_by(error: BaseException) -> None:
    """Drop the tensors that a traceback keeps, so that there is memory to write results."""
    chain = [raised for raised in (error, error.__cause__) if raised is not None]
    if any(map(is_out_of_memory, chain)):
        for raised in chain:
            traceback.clear_frames(raised.__traceback__)
