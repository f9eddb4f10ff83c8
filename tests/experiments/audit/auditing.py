"""Audits of small plans, without the wait for any data."""

from dataclasses import replace

from fl_dp.base.config.compose import load_config
from fl_dp.experiments.audit.attack import plan_audit, run_audit
from fl_dp.experiments.audit.game import make_game
from fl_dp.privacy.planning import make_plan

TWO_TENSORS = (30, 3)


def planned(overrides, canaries=1000, adversary=None, *, tensors=TWO_TENSORS, sizes=(20,) * 200):
    config = load_config(
        f"rounds=1 clients.per_round=100 device=cpu dp.secure_rng=false {overrides}"
    )
    game = make_game(config, make_plan(config, tensors, sizes), canaries, adversary)
    return plan_audit(game, 0.95), config


def audited(*arguments, **named):
    return run_audit(*planned(*arguments, **named))


def reseeded(audit, config, seed):
    """The same audit with other coins and noise. Every client must be a canary."""
    plan = audit.game.plan
    game = replace(audit.game, plan=replace(plan, sampler=replace(plan.sampler, seed=seed)))
    return replace(audit, game=game), replace(config, seed=seed)
