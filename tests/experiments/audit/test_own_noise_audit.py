from pathlib import Path

import pytest
from experiments.audit.auditing import audited

from fl_dp.base.config.compose import load_config
from fl_dp.experiments.audit.game import make_game
from fl_dp.privacy.planning import make_plan

CENTRAL = "engine=batched dp.trust=central clients.sampling=cyclic dp.noise_multiplier=2"


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    ("name", "overrides", "canaries"),
    [
        ("Unflagged", CENTRAL, 3000),
        pytest.param("Echo", f"{CENTRAL} rounds=2", 6000, marks=pytest.mark.slow),
        pytest.param("Unflagged", "dp.noise_multiplier=4", 1500, marks=pytest.mark.slow),
        pytest.param(
            "OwnLaplace", "dp=update_laplace dp.laplace_scale=1", 300, marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.parametrize("fraction", [1.0, 0.5])
def test_half_of_the_claimed_noise_is_refuted_and_all_of_it_is_not(
    name, overrides, canaries, fraction
):
    own = f"noise=custom noise._target_=privacy.noises.{name} +noise.fraction={fraction}"
    assert audited(f"{overrides} {own}", canaries).refuted == (fraction < 1)


@pytest.mark.slow
def test_the_examples_noise_is_not_refuted(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    verdict = audited(f"{CENTRAL} noise=custom noise._target_=own_noise.Logistic", 3000)
    assert 0 < verdict.epsilon_lower_bound < verdict.audit.game.claim.epsilon


def test_without_a_sum_the_public_claim_is_attacked_with_the_servers_view():
    config = load_config("rounds=1 dp.noise_multiplier=4")
    game = make_game(config, make_plan(config, [3], [1] * 200, summed=False), 100, "public")
    assert (game.sees_releases, game.tails) == (True, -1)
