"""The course of a run: its rounds, a checkpoint after each, and its end, however that comes."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch

from fl_dp.atomic import replacing
from fl_dp.engines.base import Engine
from fl_dp.errors import InputError, RunError, cause_of, warn
from fl_dp.federation.aggregator import Round
from fl_dp.federation.simulated import Ledgers, drops_out
from fl_dp.federation.strategy import PrivateFedAvg
from fl_dp.learning.evaluation import Evaluation, evaluate
from fl_dp.preparation import Setup
from fl_dp.privacy.advice import caveats_for, warnings_for
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.results.checkpoint import Checkpoint
from fl_dp.results.folder import (
    CHECKPOINT,
    COLUMNS,
    MODEL,
    REPORT,
    RESULT,
    Row,
    write_metrics,
    write_result,
)
from fl_dp.results.outcome import Result
from fl_dp.results.progress import epsilons_text, progress
from fl_dp.results.record import privacy_record, versions

OnRound = Callable[[Row], object]


class Run:
    """Nothing of a round is shown or saved before its checkpoint, so none is released twice."""

    def __init__(self, setup: Setup, folder: Path) -> None:
        self._setup, self._folder = setup, folder
        self._config, self._plan = setup.recipe.config, setup.recipe.plan
        network = setup.recipe.network
        self._strategy = PrivateFedAvg(
            self._plan, self._config.server, network.layout, network.initial
        )
        self._fingerprint = setup.fingerprint()
        self._ledgers: Ledgers = {}
        self._rows: list[Row] = []
        self._warnings: list[str] = []
        self._masked = False
        # The last round whose releases the server may have seen. A lost one has no row.
        self._exposed = 0
        if self._config.resume is not None:
            checkpoint = self._restore()
            self._exposed = len(self._rows) + checkpoint.next_round_begun
            self._warnings = checkpoint.warnings

    def train(self, engine: AbstractContextManager[Engine], on_round: OnRound | None) -> Result:
        """Leaves a readable result behind even when it raises, if the disk allows."""
        try:
            self._save()
            for warning in (*self._setup.warnings, *warnings_for(self._plan)):
                self._warn(warning)
            planned, schedule = self._plan.planned(), self._plan.schedule
            print(
                f"Clients: {schedule.population:,}, with {schedule.per_round:,} a round. "
                f"dp={self._plan.dp.mechanism}, {self._plan.dp.trust} trust. "
                f"Planned {epsilons_text(planned.server.epsilon, planned.public.epsilon)}",
                flush=True,
            )
            with engine as opened:
                self._masked = opened.masks_shares
                status = self._rounds(opened, on_round)
            self._save()
        except KeyboardInterrupt:
            if result := self._end_early("interrupted", None):
                print(result)
            raise
        except Exception as error:
            self._end_early("failed", cause_of(error))
            if isinstance(error, InputError | RunError):
                raise
            raise self._failure(error) from error
        try:
            return self._conclude(status, None, self._evaluate())
        except Exception as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> RunError:
        if isinstance(error, OSError) and (self._folder / CHECKPOINT).exists():
            return RunError(f"{cause_of(error)}. Mend that, and go on with resume={self._folder}")
        return RunError(cause_of(error))

    def _rounds(self, engine: Engine, on_round: OnRound | None) -> str:
        config, strategy = self._config, self._strategy
        if len(self._rows) < config.rounds:
            # After a kill, these would state an earlier, lower ε.
            for name in (RESULT, REPORT):
                (self._folder / name).unlink(missing_ok=True)
            # Seeded noise replays a lost round exactly. Secure noise cannot, so it stays spent.
            if self._plan.dp.secure_rng and (lost := self._forfeit_lost_round()):
                self._rows.append(self._row(lost, Diagnostics()))
                self._warn(f"Round {len(self._rows)} was cut short. It is charged, and not redone.")
            self._save(going_on=True)
        with progress(len(self._rows), config.rounds) as show:
            for number in range(len(self._rows) + 1, config.rounds + 1):
                started = time.perf_counter()
                current = strategy.begin_round(number)
                if current is None:
                    return "budget_exhausted"
                self._exposed = number
                present = [c for c in current.cohort if not drops_out(config, c, number)]
                diagnostics = engine.run_round(strategy, present, self._ledgers)
                row = self._row(strategy.finish_round(), diagnostics)
                row["seconds"] = time.perf_counter() - started
                if number % config.eval_every == 0 or number == config.rounds:
                    scores = self._evaluate()
                    row |= {"accuracy": scores.accuracy, "loss": scores.loss}
                self._rows.append(row)
                self._save(going_on=True)
                write_metrics(self._folder, self._rows)
                self._warn_about(current, diagnostics)
                show(row)
                if on_round is not None:
                    on_round(dict(row))
        return "finished"

    def _row(self, ended: Round, diagnostics: Diagnostics) -> Row:
        spent, bound = self._plan.spent(self._strategy.log), ended.request.clipping_norm
        noise = self._plan.sum_noise_std(diagnostics.steps or len(ended.replied), bound or 0)
        figures = {
            "round": ended.request.round,
            "epsilon_server": spent.server.epsilon,
            "epsilon_public": spent.public.epsilon,
            "clipping_norm": bound,
            "replies": len(ended.replied),
            **diagnostics.columns(noise),
        }
        return {key: None if figures.get(key) == math.inf else figures.get(key) for key in COLUMNS}

    def _warn_about(self, ended: Round, diagnostics: Diagnostics) -> None:
        if diagnostics.example_error:
            self._warn(f"An example's gradient counted as zero: {diagnostics.example_error}")
        elif diagnostics.non_finite:
            self._warn(
                "Training gave NaN or infinity, and those contributions counted as zero. "
                "Check the data, or lower train.lr."
            )
        if ended.aborted and ended.cohort and self._plan.min_replies > 1:
            self._warn(
                f"Rounds with fewer than {self._plan.min_replies} replies were aborted, and left "
                "the model as it was."
            )

    def _warn(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.append(warning)
            warn(warning)

    def _evaluate(self) -> Evaluation:
        data = self._setup.data
        return evaluate(
            self._setup.recipe.network, self._strategy.final_model(), data.held_out, data.classes
        )

    def _save(self, *, going_on: bool = False) -> None:
        """`going_on` marks the next round as begun, which a kill would leave no time to do."""
        completed = len(self._rows)
        begun = self._exposed > completed or (going_on and completed < self._config.rounds)
        config = asdict(replace(self._config, resume=None))
        state = self._strategy.state()
        Checkpoint(
            config, self._fingerprint, state, self._ledgers, self._rows, self._warnings, begun
        ).save(self._folder)

    def _restore(self) -> Checkpoint:
        checkpoint = Checkpoint.load(self._folder)
        if checkpoint.fingerprint != self._fingerprint:
            raise InputError(
                f"resume: the data, the model or the loss is not what {self._folder} was trained "
                "with. Give it the same ones, or start a new run."
            )
        self._strategy.restore(checkpoint.strategy)
        self._ledgers, self._rows = checkpoint.ledgers, checkpoint.rows
        return checkpoint

    def _forfeit_lost_round(self) -> Round | None:
        """Charge a round that has no row. A trusted server's was never released, so it is free."""
        strategy, number = self._strategy, len(self._rows) + 1
        if self._exposed < number or self._plan.server_adds_noise:
            return None
        if lost := strategy.begin_round(number):
            for client in lost.cohort:
                refusal = self._setup.clients.charge(
                    client, strategy.arrays, lost.request, self._ledgers
                )
                if refusal is not None:
                    strategy.receive(client, refusal)
            strategy.forfeit_round()
        return lost

    def _end_early(self, status: str, error: str | None) -> Result | None:
        """Ends from the checkpoint, because what is in memory may be half updated."""
        try:
            self._restore()
            with suppress(OSError):
                self._save()
            scores = Evaluation()
            # The model's own error may be what ended the run.
            with suppress(Exception):
                scores = self._evaluate()
            return self._conclude(status, error, scores)
        except Exception as failure:
            if (self._folder / CHECKPOINT).exists():
                warn(f"{RESULT} was not written. {cause_of(failure)}")
            return None

    def _conclude(self, status: str, error: str | None, scores: Evaluation) -> Result:
        setup, plan = self._setup, self._plan
        # For this result only: the checkpoint keeps the round open, to be replayed or charged.
        if lost := self._forfeit_lost_round():
            self._warn(f"Round {lost.request.round} was cut short, and the ε includes it.")
        if self._rows:
            self._rows[-1] |= {"accuracy": scores.accuracy, "loss": scores.loss}
        record = {
            "status": status,
            "error": error,
            "rounds_completed": len(self._rows),
            "evaluated_on": setup.data.held_out_name,
            **asdict(scores),
            **privacy_record(plan, plan.spent(self._strategy.log)),
            "planned_privacy": plan.planned().as_json(),
            "caveats": [*caveats_for(plan, masked=self._masked), *setup.data.caveats],
            "warnings": self._warnings,
            "given": setup.given,
            "config": asdict(replace(self._config, resume=None)),
            "versions": versions(),
        }
        state_dict = setup.recipe.network.layout.state_dict(self._strategy.final_model())
        with replacing(self._folder / MODEL) as file:
            torch.save(state_dict, file)
        write_metrics(self._folder, self._rows)
        # That of a resumed run would state the earlier, lower ε.
        (self._folder / REPORT).unlink(missing_ok=True)
        write_result(self._folder, record)
        if self._config.report:
            self._report()
        return Result(self._folder, state_dict, self._rows, record)

    def _report(self) -> None:
        try:
            from fl_dp.results.report.reading import read_run
            from fl_dp.results.report.writing import write_run_report

            write_run_report(read_run(self._folder), self._folder)
        except Exception as error:
            warn(f"The results are saved, but {REPORT} is not. {cause_of(error)}")
