"""A whole audit: toss the coins, play, guess, and judge the claim."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fl_dp.audit import attack
from fl_dp.audit.bounds import LowerBound, Tally, gaussian_bound, steinke_bound
from fl_dp.audit.canaries import canary_clients
from fl_dp.audit.game import Game
from fl_dp.audit.play import play
from fl_dp.config.schema import Config
from fl_dp.privacy.randomness import Floats, seeded_generator

_BOUNDS: dict[str, LowerBound] = {"f_dp": gaussian_bound, "steinke": steinke_bound}


@dataclass(frozen=True)
class Trial:
    """One test, on one kind of canary, as fixed before the run."""

    kind: str
    members: NDArray[np.int64]
    guesses: int


@dataclass(frozen=True)
class Finding:
    kind: str
    scores: Floats
    heads: NDArray[np.bool_]
    tally: Tally
    epsilon: float


@dataclass(frozen=True)
class Audit:
    game: Game
    confidence: float
    test: str
    trials: tuple[Trial, ...]

    def lower_bound(self, tally: Tally) -> float:
        # The trials share the chance of a false alarm, so the best of their bounds still holds.
        significance = (1 - self.confidence) / len(self.trials)
        return _BOUNDS[self.test](tally, self.game.claim.delta, significance)

    @property
    def reach(self) -> float:
        """The bound if every guess were right. A claim above it cannot be refuted."""
        return max(
            self.lower_bound(Tally(len(trial.members), trial.guesses, trial.guesses))
            for trial in self.trials
        )


@dataclass(frozen=True)
class Verdict:
    audit: Audit
    findings: tuple[Finding, ...]

    @property
    def epsilon_lower_bound(self) -> float:
        return max(finding.epsilon for finding in self.findings)

    @property
    def refuted(self) -> bool:
        return self.epsilon_lower_bound > self.audit.game.claim.epsilon


def plan_audit(game: Game, confidence: float) -> Audit:
    test = "steinke" if game.loss.sampled or game.loss.pure_epsilon else "f_dp"
    flipping = game.flipping[: game.canaries]
    kinds = {"steady": np.flatnonzero(~flipping), "flipping": np.flatnonzero(flipping)}
    kinds = {kind: members for kind, members in kinds.items() if len(members)}
    significance = (1 - confidence) / len(kinds)
    trials = (
        Trial(kind, members, attack.guess_count(game, len(members), _BOUNDS[test], significance))
        for kind, members in kinds.items()
    )
    return Audit(game, confidence, test, tuple(trials))


def run_audit(audit: Audit, config: Config, on_run: Callable[[], object] = lambda: None) -> Verdict:
    game = audit.game
    shape = (game.runs, game.width)
    heads = seeded_generator(config.seed, "canary coins").random(shape) < 0.5
    flipping, scores = game.flipping.reshape(shape), np.zeros(shape)
    for run, seen in enumerate(play(game, canary_clients(config, game, heads))):
        scores[run] = attack.scores(game, seen, flipping[run])
        on_run()
    findings = []
    for trial in audit.trials:
        own_scores, own_heads = scores.ravel()[trial.members], heads.ravel()[trial.members]
        tally = attack.tally(
            own_scores, own_heads, trial.guesses, heads_only=bool(game.loss.sampled)
        )
        findings.append(Finding(trial.kind, own_scores, own_heads, tally, audit.lower_bound(tally)))
    return Verdict(audit, tuple(findings))
