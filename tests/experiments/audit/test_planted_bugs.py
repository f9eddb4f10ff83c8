"""Each bug is planted in the code that real runs use, and the audit must refute the claim."""

from dataclasses import replace

import pytest
from experiments.audit.auditing import SHARED_STEPS, SKELLAM, WIDE_TENSORS, audited

from fl_dp.base.errors import RunError
from fl_dp.privacy import clipping, contributions, mechanism, shares
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.sensitivity import Clipper

# Each claims an ε of about 2.
LOCAL = "dp.noise_multiplier=4"
BATCHED = "engine=batched dp.noise_multiplier=0.2"
DISTRIBUTED = "engine=batched dp.trust=distributed dp.noise_multiplier=2"
CENTRAL = "engine=batched dp.trust=central clients.sampling=cyclic dp.noise_multiplier=2"
BANDED = f"{CENTRAL} dp.bands=2 rounds=2"
POISSON = "engine=batched dp.trust=central dp.noise_multiplier=1.8 rounds=2"
LAPLACE = "dp=update_laplace dp.laplace_scale=1"
DP_SGD = "dp=dp_sgd dp.noise_multiplier=2"
SAMPLED_DP_SGD = "dp=dp_sgd dp.noise_multiplier=1.8 train.batch_size=10"


def scale_noise(monkeypatch, factor):
    real = mechanism.draw_noise
    monkeypatch.setattr(mechanism, "draw_noise", lambda *a, **k: real(*a, **k) * factor)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    ("overrides", "canaries"),
    [
        (LOCAL, 100),
        (BATCHED, 100),
        (POISSON, 500),
        (SAMPLED_DP_SGD, 500),
    ],
)
def test_no_noise(monkeypatch, overrides, canaries):
    scale_noise(monkeypatch, 0)
    assert audited(overrides, canaries).refuted


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    ("overrides", "canaries"),
    [
        pytest.param(LOCAL, 1500, marks=pytest.mark.slow),
        pytest.param(LAPLACE, 300, marks=pytest.mark.slow),
        (BATCHED, 3000),
        (DISTRIBUTED, 3000),
        (CENTRAL, 3000),
        pytest.param(BANDED, 6000, marks=pytest.mark.slow),
        pytest.param(DP_SGD, 3000, marks=pytest.mark.slow),
        pytest.param(f"{SHARED_STEPS} dp.trust=distributed", 3000, marks=pytest.mark.slow),
        pytest.param(f"{SHARED_STEPS} dp.trust=central", 3000, marks=pytest.mark.slow),
    ],
)
def test_half_the_noise(monkeypatch, overrides, canaries):
    scale_noise(monkeypatch, 0.5)
    assert audited(overrides, canaries).refuted


@pytest.mark.slow
def test_half_of_the_skellam_noise(monkeypatch):
    real = shares.skellam
    monkeypatch.setattr(shares, "skellam", lambda rng, variance, n: real(rng, variance / 4, n))
    assert audited(SKELLAM, 2000, tensors=WIDE_TENSORS).refuted


@pytest.fixture
def no_clipping(monkeypatch):
    real = clipping.scaling

    def unscaled(clipper, norms):
        clipped = real(clipper, norms)
        return replace(clipped, factors=clipped.factors**0)

    for module in (clipping, contributions):
        monkeypatch.setattr(module, "scaling", unscaled)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    ("overrides", "canaries"),
    [
        (LOCAL, 100),
        (BATCHED, 300),
        (POISSON, 500),
        # At this bound a canary of 10,000 C would wrap to exactly zero.
        (f"{DISTRIBUTED} engine=inprocess dp.clipping_norm=0.8192", 100),
        (SAMPLED_DP_SGD, 500),
        (f"{SHARED_STEPS} dp.trust=distributed", 500),
    ],
)
def test_no_clipping(no_clipping, overrides, canaries):
    assert audited(overrides, canaries).refuted


def test_without_clipping_no_skellam_share_is_sent(no_clipping):
    with pytest.raises(RunError, match="not clipped"):
        audited(SKELLAM, 100)


@pytest.mark.parametrize(
    "overrides",
    [BATCHED, DP_SGD, *(pytest.param(o, marks=pytest.mark.slow) for o in (LOCAL, LAPLACE))],
)
def test_per_layer_accounted_as_global(monkeypatch, overrides):
    monkeypatch.setattr(Clipper, "l2_sensitivity", 1.0)
    monkeypatch.setattr(Clipper, "l1_sensitivity", 1.0)
    verdict = audited(f"{overrides} dp.clip_scope=per_layer", 500, tensors=[5] * 6)
    assert verdict.audit.game.claim.epsilon == pytest.approx(2, abs=0.01)
    assert verdict.refuted


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    "overrides",
    [
        f"{LOCAL} rounds=4",
        f"{BATCHED} rounds=4",
        f"{DP_SGD} rounds=4",
        # One turn each, but the round in which a client is absent shows the noise.
        f"{CENTRAL} rounds=2",
        f"{SHARED_STEPS} dp.trust=central rounds=2",
    ],
)
def test_the_same_noise_in_two_rounds(monkeypatch, overrides):
    real = PrivacyPlan.stream
    monkeypatch.setattr(
        PrivacyPlan, "stream", lambda self, use, client, _: real(self, use, client, 1)
    )
    verdict = audited(overrides, 120)
    steady, flipping = verdict.findings
    assert verdict.refuted
    assert steady.epsilon < verdict.audit.game.claim.epsilon < flipping.epsilon


def test_shares_that_count_on_the_noise_of_colluders(monkeypatch):
    # The whole sum has the stated noise, and only its honest quarter has too little.
    scale_noise(monkeypatch, (25 / 100) ** 0.5)
    assert audited(f"{DISTRIBUTED} dp.colluders=75", 3000).refuted


def test_distributed_shares_that_count_on_more_replies_than_a_round_needs(monkeypatch):
    scale_noise(monkeypatch, (20 / 100) ** 0.5)
    assert audited(f"{DISTRIBUTED} clients.dropout=0.1 dp.min_replies=20", 1000).refuted
