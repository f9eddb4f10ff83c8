import math
import re

import numpy as np
import pytest
from privacy.noises import Echo, Flagged, OwnLaplace, Unaccounted, Unflagged
from privacy.plans import gaussian_epsilon, plan_for, spent_by

import fl_dp
from fl_dp.base.errors import InputError
from fl_dp.privacy.combinations import OWN_NOISE_REFUSALS

CYCLIC = {"trust": "central", "clients": {"sampling": "cyclic"}}
ADAPTIVE = {**CYCLIC, "adaptive": {"enabled": True}}
REFUSED = {
    "own_noise_has_no_bands": (Flagged, [{**CYCLIC, "bands": 2}, {**CYCLIC, "correlation": "blt"}]),
    "state_needs_central_cyclic": (
        Echo,
        [{}, {"trust": "distributed"}, {"trust": "central"}, ADAPTIVE],
    ),
    "state_needs_total_loss": (Unaccounted, [CYCLIC]),
    "shares_need_gaussian": (Unflagged, [{"trust": "distributed"}]),
    "poisson_needs_gaussian": (Unflagged, [{"trust": "central"}]),
    "example_sampling_needs_gaussian": (Unflagged, [{"mechanism": "dp_sgd"}]),
    "adaptive_needs_gaussian": (Unflagged, [ADAPTIVE]),
}


def plan(noise, **settings):
    return plan_for([64] * 12, rounds=12, per_round=4, noise=noise, **settings)


def changed(**members):
    return type("Changed", (Unflagged,), members)()


@pytest.mark.parametrize("name", sorted(OWN_NOISE_REFUSALS.keys() | REFUSED.keys()))
def test_what_cannot_be_accounted_is_refused(name):
    kind, cases = REFUSED[name]
    wording = max(re.split(r"\{.*?\}", OWN_NOISE_REFUSALS[name].message), key=len)
    for settings in cases:
        with pytest.raises(InputError, match=re.escape(wording)):
            plan(kind(), **settings)


def test_the_loss_has_no_default():
    with pytest.raises(TypeError, match="privacy_loss"):
        type("Silent", (fl_dp.Noise,), {"draw": Unflagged.draw})()


def test_clients_noise_is_not_added_up_unless_the_noise_says_so():
    spent = spent_by(plan(Unflagged(), noise_multiplier=4.0))
    assert spent.public == spent.server
    assert spent.server.epsilon == pytest.approx(gaussian_epsilon(1))
    assert spent.server.as_json()["claimed_by"] == "Unflagged"


@pytest.mark.parametrize(
    "settings", [{}, {"trust": "distributed"}, {"trust": "central"}, {"mechanism": "dp_sgd"}]
)
def test_a_standard_normal_earns_what_the_gaussian_does(settings):
    own, built_in = (plan(n, noise_multiplier=2.0, **settings).planned() for n in (Flagged(), None))
    assert own.public.epsilon == pytest.approx(built_in.public.epsilon)


def test_a_pure_loss_holds_at_delta_zero_and_pays_for_an_l2_clip():
    public = plan(OwnLaplace(), noise_multiplier=2.0, **CYCLIC).planned().public
    assert (public.epsilon, public.delta) == (pytest.approx(4 * math.sqrt(10) / 2), 0)


@pytest.mark.parametrize(("kind", "settings"), [(Unflagged, {}), (OwnLaplace, {}), (Echo, CYCLIC)])
def test_a_target_calibrates_against_the_stated_loss(kind, settings):
    targeted = plan(kind(), target_epsilon=3.0, target_adversary="public", **settings)
    assert 2.99 < spent_by(targeted).public.epsilon <= 3


@pytest.mark.parametrize(
    "loss",
    [
        lambda: None,
        lambda: 1.0,
        fl_dp.PrivacyLoss,
        lambda: fl_dp.PrivacyLoss(mu_squared=math.nan),
        lambda: fl_dp.PrivacyLoss(pure_epsilon=-1),
        lambda: fl_dp.PrivacyLoss.gaussian(1.0, rate=0.1),
    ],
)
def test_a_loss_that_is_none_or_nonsense_is_refused(loss):
    with pytest.raises(InputError, match="no usable privacy loss"):
        plan(changed(privacy_loss=lambda *_: loss()))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda _, stream, size: stream.normal(1), "shape"),
        (lambda _, stream, size: stream.normal(size) * math.inf, "not finite"),
        (lambda _, stream, size: np.zeros(size), "stream"),
        (lambda _, stream, size: np.random.default_rng().normal(size=size), "stream"),
    ],
)
def test_a_bad_draw_is_refused(draw, message):
    with pytest.raises(InputError, match=message):
        plan(changed(draw=draw))


def test_state_that_is_hidden_in_attributes_is_refused():
    def draw(self, stream, size):
        self.fraction = stream.normal(size) - self.fraction
        return self.fraction

    with pytest.raises(InputError, match="keep state only through correlate"):
        plan(changed(draw=draw))


def test_the_digest_covers_the_class_and_all_of_its_parameters():
    long, other = np.ones(5000), np.ones(5000)
    other[2500] = 2
    noises = [None, Unflagged(), Unflagged(0.5), Flagged(), changed(t=long), changed(t=other)]
    assert len({plan(noise).digest for noise in noises}) == len(noises)
    assert plan(Unflagged()).digest == plan(Unflagged()).digest


def test_dp_none_is_a_baseline_without_it(run):
    result = run("dp=none rounds=0 model=linear", noise=Flagged())
    assert result.privacy["public"]["epsilon"] is None and not result.warnings
