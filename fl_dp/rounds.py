"""The course of a run: its rounds, a checkpoint after each, and its end, however that comes."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path

import torch

from fl_dp.atomic import replacing
from fl_dp.engines.base import Engine
from fl_dp.errors import InputError, RunError, cause_of
from fl_dp.federation.aggregator import Round
from fl_dp.federation.simulated import Ledgers, drops_out
from fl_dp.federation.strategy import PrivateFedAvg
from fl_dp.learning.evaluation import Evaluation, evaluate
from fl_dp.preparation import Setup
from fl_dp.privacy.advice import caveats_for, warnings_for
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.results.checkpoint import Checkpoint
from fl_dp.results.folder import COLUMNS, MODEL, REPORT, Row, write_metrics, write_result
from fl_dp.results.outcome import Result
from fl_dp.results.progress import epsilons_text, progress, warn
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
        self._mid_round = False
        if self._config.resume is not None:
            begun = self._restore().next_round_begun
            # Seeded noise replays the lost round exactly. Secure noise cannot, so it stays spent.
            if begun and self._plan.dp.secure_rng and self._forfeit_next_round():
                self._warn(f"Round {len(self._rows)} was cut short. It is charged, and not redone.")
        self._save(next_round_begun=False)

    def train(self, engine: AbstractContextManager[Engine], on_round: OnRound | None) -> Result:
        """Leaves a readable result behind even when it raises."""
        try:
            for warning in warnings_for(self._plan):
                self._warn(warning)
            planned, schedule = self._plan.planned(), self._plan.schedule
            print(
                f"{schedule.population:,} clients, {schedule.per_round:,} a round, "
                f"dp={self._plan.dp.mechanism}, {self._plan.dp.trust} trust. "
                f"Planned {epsilons_text(planned.server.epsilon, planned.public.epsilon)}",
                flush=True,
            )
            with engine as opened:
                self._masked = opened.masks_shares
                status = self._rounds(opened, on_round)
            self._save(next_round_begun=False)
        except KeyboardInterrupt:
            print(self._end_early("interrupted", None))
            raise
        except Exception as error:
            self._end_early("failed", cause_of(error))
            if isinstance(error, InputError | RunError):
                raise
            raise RunError(cause_of(error)) from error
        return self._conclude(status, None)

    def _rounds(self, engine: Engine, on_round: OnRound | None) -> str:
        config, strategy = self._config, self._strategy
        self._save(next_round_begun=len(self._rows) < config.rounds)
        with progress(len(self._rows), config.rounds) as show:
            for number in range(len(self._rows) + 1, config.rounds + 1):
                started = time.perf_counter()
                current = strategy.begin_round(number)
                if current is None:
                    return "budget_exhausted"
                self._mid_round = True
                present = [c for c in current.cohort if not drops_out(config, c, number)]
                diagnostics = engine.run_round(strategy, present, self._ledgers)
                row = self._row(strategy.finish_round(), diagnostics)
                row["seconds"] = time.perf_counter() - started
                if number % config.eval_every == 0 or number == config.rounds:
                    scores = self._evaluate()
                    row |= {"accuracy": scores.accuracy, "loss": scores.loss}
                self._rows.append(row)
                self._save(next_round_begun=number < config.rounds)
                self._mid_round = False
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

    def _save(self, *, next_round_begun: bool) -> None:
        config = asdict(replace(self._config, resume=None))
        state = self._strategy.state()
        Checkpoint(
            config, self._fingerprint, state, self._ledgers, self._rows, next_round_begun
        ).save(self._folder)

    def _restore(self) -> Checkpoint:
        checkpoint = Checkpoint.load(self._folder)
        if checkpoint.fingerprint != self._fingerprint:
            raise InputError(
                f"resume: the data or the model is not what {self._folder} was trained with. "
                "Give it the same ones, or start a new run."
            )
        self._strategy.restore(checkpoint.strategy)
        self._ledgers, self._rows = checkpoint.ledgers, checkpoint.rows
        return checkpoint

    def _forfeit_next_round(self) -> bool:
        """Charge the round that was lost. A trusted server's was never released, so it is free."""
        strategy = self._strategy
        if self._plan.server_adds_noise or not (
            current := strategy.begin_round(len(self._rows) + 1)
        ):
            return False
        for client in current.cohort:
            refusal = self._setup.clients.charge(
                client, strategy.arrays, current.request, self._ledgers
            )
            if refusal is not None:
                strategy.receive(client, refusal)
        strategy.forfeit_round()
        self._rows.append(self._row(current, Diagnostics()))
        return True

    def _end_early(self, status: str, error: str | None) -> Result:
        if self._mid_round:
            # Back to the last whole round, with an ε that counts the broken one too.
            completed = len(self._restore().rows)
            if completed < self._config.rounds:
                self._forfeit_next_round()
            del self._rows[completed:]
        else:
            self._save(next_round_begun=False)
        return self._conclude(status, error)

    def _conclude(self, status: str, error: str | None) -> Result:
        setup, plan, scores = self._setup, self._plan, self._evaluate()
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
