"""What a run has done so far, saved to its checkpoint and restored from it."""

import math
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from fl_dp.base.errors import NotTheSameRun, warn
from fl_dp.base.notes import Note, as_note
from fl_dp.base.signals import uninterrupted
from fl_dp.data.examples import AnyExamples
from fl_dp.experiments.breakdown import broken_down
from fl_dp.experiments.personal import personal_scores
from fl_dp.experiments.preparation import Setup
from fl_dp.federation.engines.base import ClientStates
from fl_dp.federation.protocol import ClientResult
from fl_dp.federation.round import Round
from fl_dp.federation.strategy import PrivateFedAvg
from fl_dp.privacy.mechanism import Curator
from fl_dp.results.checkpoint import Checkpoint, FrozenTensors, Journal
from fl_dp.results.folder import Attendance, Row
from fl_dp.results.handover.recording import meaning_of, recorded_meaning
from fl_dp.results.identity import replays_exactly
from fl_dp.results.resume import environment
from fl_dp.results.score_advice import score_warnings
from fl_dp.results.scores import headline_first
from fl_dp.results.upgrades import without_cleared
from fl_dp.training.calibration import aims_at_the_mean
from fl_dp.training.evaluation import (
    Evaluation,
    Scores,
    client_scores,
    evaluate,
    loss_by_batch_statistics,
    with_calibration,
)
from fl_dp.training.tasks.builtin import Classification

# The most examples on which the loss of a model that takes tokens or pictures is watched.
_SAMPLE = 128
# BatchNorm's statistics lag if each batch's own give less than this share of the loss.
_CLEARLY_LOWER = 0.7


class RunState:
    """The server, the clients' states and the rows of a run, new or resumed."""

    def __init__(self, setup: Setup, folder: Path) -> None:
        self.setup, self.folder = setup, folder
        self.config, self.plan = setup.recipe.config, setup.recipe.plan
        network = setup.recipe.network
        self.strategy = PrivateFedAvg(
            self.plan,
            self.config.server,
            setup.recipe.layout,
            network.initial,
            setup.recipe.algorithm,
            device=network.device,
        )
        self.strategy.charge_queries(len(setup.preparing.queries))
        self.client_states = ClientStates(dict(setup.preparing.client_states.ledgers))
        self.rows: list[Row] = []
        self.warnings: list[Note] = []
        # In a deployment, an entry for each round.
        self.attendance: list[Attendance] = []
        # Whether distributed trust ran under real secure aggregation.
        self.masked = False
        # The last round whose releases the server may have seen. A lost one has no row.
        self.exposed = 0
        self.initial_loss: float | None = None
        self._fingerprint, self._meaning = setup.fingerprint(), meaning_of(setup.data)
        self._stored_config = asdict(replace(self.config, resume=None))
        self._environment = environment(network.device)
        # Any round that was cut short in another environment, where it may have rounded otherwise.
        self._foreign_round = 0
        network.load(network.initial, training=False)
        self.frozen = FrozenTensors(network.resident, folder, pretrained=bool(setup.pretrained))
        self._journal = Journal(folder)
        if self.config.resume is not None:
            self._resume()

    def _resume(self) -> None:
        checkpoint = self.restore()
        self._check_same_meaning(checkpoint)
        self.exposed = len(self.rows) + checkpoint.next_round_begun
        # Another number of rounds gives a round that was cut short another learning rate.
        falls = self.config.train.round_schedule != "constant"
        has_other_rate = falls and checkpoint.config["rounds"] != self.config.rounds
        if checkpoint.environment != self._environment or has_other_rate:
            self._foreign_round = self.exposed
        self.initial_loss = checkpoint.initial_loss
        self.warnings = without_cleared(checkpoint.warnings, self.setup.data.caveats)
        # Whoever goes on must hear again that the ε does not hold.
        for warning in self.warnings:
            if warning.kind.bar:
                warn(warning)

    def _check_same_meaning(self, checkpoint: Checkpoint) -> None:
        """Refuse other units or names, which scaling and numbering hide from the fingerprint."""
        before = checkpoint.meaning or recorded_meaning(self.folder)
        for part, digest in (before or {}).items():
            if digest != self._meaning[part]:
                raise NotTheSameRun(
                    f"resume: the {part} are not those that {self.folder} was trained with. Give "
                    "it the same data, or start a new run."
                )

    def warn(self, warning: str) -> None:
        """Show and record `warning`, unless the run has done so before."""
        if warning not in self.warnings:
            self.warnings.append(as_note(warning))
            warn(warning)

    def evaluate(self, examples: AnyExamples | None = None) -> Evaluation:
        """Score the model as it stands, by default on all held-out examples."""
        examples = self.setup.data.held_out if examples is None else examples
        model, size = self.strategy.final_model(), self.config.train.batch_size
        found = evaluate(self.setup.recipe.network, model, examples, size)
        names = headline_first(found.scores, found.per_class, self.config.objective)
        return replace(found, scores={name: found.scores[name] for name in names})

    def watched_loss(self, whole: Evaluation | None = None) -> float | None:
        """Return the figure that shows whether training did harm, from a sample if it is dear."""
        held_out = self.setup.data.held_out
        if self.setup.recipe.network.fed_task and len(held_out) > _SAMPLE:
            whole = self.evaluate(held_out[np.arange(_SAMPLE) * len(held_out) // _SAMPLE])
        scores = (whole or self.evaluate()).scores
        if not self._watches_errors:
            return scores.get("loss")
        return None if scores.get("loss") is None else 1 - (scores.get("accuracy") or 0)

    @property
    def _watches_errors(self) -> bool:
        """Clipping leaves a fine-tuned classifier too sure of itself, so its loss often rises."""
        return isinstance(self.setup.recipe.network.fed_task, Classification)

    def final_evaluation(self, overall: Evaluation | None = None) -> Evaluation:
        """Score the final model in every way, and warn of harm. `overall` saves scoring again."""
        network, size = self.setup.recipe.network, self.config.train.batch_size
        final = with_calibration(overall or self.evaluate(), self.setup.data)
        # Without a client's own layers, the global model is not meant to predict.
        is_whole = not self.config.personal.layers
        if is_whole:
            self._check_predictions(final)
        per_client = client_scores(network, self.strategy.final_model(), self.setup.data, size)
        final = replace(final, per_client=per_client)
        began = self.initial_loss if self.rows and is_whole else None
        if began is not None and ((ended := self.watched_loss(final)) is None or ended > began):
            values = {"ended": f"{ended or math.inf:.4g}", "began": f"{began:.4g}"}
            values["figure"] = "error rate" if self._watches_errors else "loss"
            causes = "train.lr" + ", the noise" * bool(self.plan.noise)
            self.warn(Note("ended_worse", causes=causes, **values))
        if self.rows and is_whole and network.updating_norms and self.plan.private:
            self._check_statistics(final.scores.get("loss"))
        if self.setup.recipe.has_personal_models and self.setup.deployment is None:
            final = replace(final, personal_scores=self._personal_scores(final))
        return broken_down(self.setup, self.strategy.final_model(), final, self.warn)

    def _personal_scores(self, final: Evaluation) -> Scores:
        setup, model, states = self.setup, self.strategy.final_model(), self.client_states.algorithm
        try:
            found = personal_scores(setup.recipe, setup.data, setup.rows, model, states)
        finally:
            # Nothing that was learnt without noise may stay in the network that is saved.
            setup.recipe.network.load(model, training=False)
        personal = self.config.personal
        before, after = final.scores.get("loss"), found.get("loss", 0)
        if after is None:
            self.warn("Some personal model's loss is not finite. Lower personal.lr or train.lr.")
        elif before and after > before and personal.epochs and not personal.layers:
            self.warn(
                f"Fine-tuning raised the held-out loss from {before:.4g} to {after:.4g}. Lower "
                "personal.lr or personal.epochs."
            )
        return {name: found[name] for name in final.scores if name in found}

    def _check_predictions(self, final: Evaluation) -> None:
        if final.predictions and final.calibration:
            plain = aims_at_the_mean(final.predictions, final.scores["loss"])
            rounds, examples = len(self.rows), len(self.setup.data.held_out)
            for warning in score_warnings(final, self.plan, rounds, examples, aims_at_mean=plain):
                self.warn(warning)

    def _check_statistics(self, loss: float | None) -> None:
        network, model = self.setup.recipe.network, self.strategy.final_model()
        held_out, size = self.setup.data.held_out, self.config.train.batch_size
        better = loss_by_batch_statistics(network, model, held_out, size)
        if loss is not None and better is not None and 0 < better < _CLEARLY_LOWER * loss:
            self.warn(
                f"BatchNorm's running statistics lag behind the weights: the loss is {loss:.4g}, "
                f"and {better:.4g} with each batch's own. Use GroupNorm or LayerNorm, scale the "
                "inputs, or train for more rounds."
            )

    def save(self, *, going_on: bool = False) -> None:
        """Write the checkpoint.

        `going_on` marks the next round as begun, which a kill would leave no time to do. Without
        it the run may end here, so the checkpoint holds every row itself.
        """
        completed = len(self.rows)
        goes_on = going_on and completed < self.config.rounds
        checkpoint = Checkpoint(
            config=self._stored_config,
            fingerprint=self._fingerprint,
            meaning=self._meaning,
            noise=(self.plan.projected or self.plan).noise,
            queries=[*map(asdict, self.plan.queries)],
            preparation=self.setup.preparing.stored(),
            strategy=self.strategy.state(),
            frozen=self.frozen.for_checkpoint,
            ledgers=self.client_states.ledgers,
            client_states=self.client_states.algorithm,
            rows=self.rows,
            attendance=self.attendance,
            warnings=self.warnings,
            initial_loss=self.initial_loss,
            next_round_begun=self.exposed > completed or goes_on,
            environment=None if self._foreign_round > completed else self._environment,
        )
        with uninterrupted():
            self.frozen.store()
            checkpoint.save(self.folder, self._journal if going_on else None)

    def restore(self) -> Checkpoint:
        """Go back to the folder's checkpoint, unless that is of other data or objects."""
        self._drop_vectors()
        checkpoint = Checkpoint.load(self.folder)
        if checkpoint.fingerprint != self._fingerprint:
            noise = "the noise, " if self.plan.own_noise else ""
            raise NotTheSameRun(
                f"resume: {noise}the data, the model or the loss (or the task or algorithm) is not "
                f"what {self.folder} was trained with. Give it the same ones, or start a new run."
            )
        self.strategy.restore(checkpoint.strategy)
        self.client_states = ClientStates(checkpoint.ledgers, checkpoint.client_states)
        self.rows, self.attendance = checkpoint.rows, checkpoint.attendance
        return checkpoint

    def _drop_vectors(self) -> None:
        """Free the past noise and the optimiser's state: there may be no room for them twice."""
        state = self.strategy.state()
        state["curator"] = Curator(self.plan).state()
        state["optimizer"], state["average"] = dict.fromkeys(state["optimizer"]), torch.empty(0)
        self.strategy.restore(state)

    def can_replay_lost_round(self) -> bool:
        """Whether a round that was cut short, if there is one, would make the same releases again.

        Otherwise its seeded noise would meet new updates, or new noise would be a second release.
        """
        completed = len(self.rows)
        if self.exposed <= completed:
            return True
        if self.plan.dp.secure_rng or self._foreign_round > completed:
            return False
        return replays_exactly(self.setup.data, self.setup.recipe.network)

    def forfeit_lost_round(self) -> Round | None:
        """Charge a round that has no row. A trusted server's was never released, so it is free."""
        strategy, number = self.strategy, len(self.rows) + 1
        if self.exposed < number or self.plan.server_noises_rounds:
            return None
        if lost := strategy.begin_round(number):
            for client in lost.cohort:
                if refusal := self.setup.clients.charge(client, lost.spec, self.client_states):
                    lost.receive(ClientResult(client, refusal))
            strategy.forfeit_round()
        return lost
