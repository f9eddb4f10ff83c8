import re

import pytest
from privacy.plans import plan_for

from fl_dp.base.config.compose import load_config
from fl_dp.base.errors import InputError
from fl_dp.privacy.combinations import REFUSALS
from fl_dp.results.advice import caveats_for

CENTRAL = {"trust": "central"}
ADAPTIVE = {"adaptive": {"enabled": True}}
POISSON = {"clients": {"sampling": "poisson"}}
LAPLACES = ("update_laplace", "post_training_laplace")
LOCAL_ONLY = (*LAPLACES, "post_training_gaussian")
SHARED_STEPS = [{"mechanism": "dp_sgd", "trust": trust} for trust in ("central", "distributed")]
SKELLAM = {"groups": {"noise": {"name": "skellam"}}}
PERSONAL = {"personal": {"layers": ["head"]}}
BLT = {"correlation": "blt"}
NO_NOISE = [
    {"mechanism": "none"},
    {"noise_multiplier": 0.0},
    {"mechanism": "update_laplace", "laplace_scale": 0.0},
]


def with_data(**data):
    return {"mechanism": "dp_sgd", "groups": {"data": {"name": "file", **data}}}


GLM, SCORED = {"model": {"name": "glm"}}, {"evaluate": {"epsilon": 1.0}}
# For 12 clients, 4 a round: the key that the message must name, and the settings to refuse.
REFUSED = {
    "skellam_needs_shared_updates": (
        "dp.trust=distributed",
        [SKELLAM, SKELLAM | CENTRAL, SKELLAM | SHARED_STEPS[1]],
    ),
    "shared_steps_have_one_noise": (
        "dp.client_epsilon",
        [each | {"client_epsilon": {"0": 1.0}} for each in SHARED_STEPS],
    ),
    "shared_steps_need_cyclic": ("clients.sampling", [each | POISSON for each in SHARED_STEPS]),
    "shared_steps_need_fedavg": (
        "algorithm=fedavg",
        [each | {"groups": {"algorithm": {"name": "scaffold"}}} for each in SHARED_STEPS],
    ),
    "mechanism_needs_local_trust": (
        "dp.trust=local",
        [
            {"mechanism": mechanism, "trust": trust, "laplace_scale": 1.0}
            for mechanism in LOCAL_ONLY
            for trust in ("central", "distributed")
        ],
    ),
    "laplace_needs_its_scale": (
        "dp.laplace_scale",
        [{"mechanism": mechanism, "noise_multiplier": 1.0} for mechanism in LAPLACES],
    ),
    "bound_out_of_range": ("dp.clipping_norm", [{"clipping_norm": c} for c in (1e-40, 1e40)]),
    "adaptive_needs_central_global": (
        "dp.adaptive.enabled",
        [
            ADAPTIVE,
            {**ADAPTIVE, "trust": "distributed"},
            {**ADAPTIVE, **CENTRAL, "clip_scope": "per_layer"},
            {**ADAPTIVE, **CENTRAL, "mechanism": "none"},
        ],
    ),
    "bands_need_central_cyclic": (
        "clients.sampling=cyclic",
        [
            {**correlated, **other}
            for correlated in ({"bands": 2}, BLT)
            for other in ({}, {"trust": "distributed"}, {**CENTRAL, **POISSON})
        ],
    ),
    "bands_need_fixed_bound": (
        "dp.adaptive.enabled=false",
        [{**c, **CENTRAL, **ADAPTIVE} for c in ({"bands": 2}, BLT)],
    ),
    "buffers_need_fewer_rounds": ("rounds", [{**BLT, **CENTRAL, "rounds": 10**6 + 1}]),
    "examples_must_not_displace": (
        "train.max_examples",
        [{"mechanism": "dp_sgd", "train": {"max_examples": 2}}],
    ),
    "shared_steps_have_one_model": (
        "personal.layers",
        [{"mechanism": "dp_sgd", **CENTRAL, "groups": PERSONAL}],
    ),
    "personal_layers_have_no_one_score": (
        "compare_sites=false",
        [{"groups": PERSONAL | {"compare_sites": True}}],
    ),
    "bands_exceed_gap": ("least gap", [{"bands": 4, **CENTRAL}]),
    "poisson_needs_central_trust": (
        "clients.sampling=poisson",
        [POISSON, {**POISSON, "trust": "distributed"}, {**POISSON, "mechanism": "dp_sgd"}],
    ),
    "target_needs_noise": ("dp.target_epsilon", [{**n, "target_epsilon": 1.0} for n in NO_NOISE]),
    "client_targets_need_noise": (
        "dp.client_epsilon",
        [{**none, "client_epsilon": {"0": 1.0}} for none in NO_NOISE],
    ),
    "per_client_needs_dp_sgd": (
        "dp=dp_sgd",
        [
            {**asked, "mechanism": mechanism, "target_epsilon": 1.0}
            for asked in ({"calibrate": "per_client"}, {"client_epsilon": {"0": 1.0}})
            for mechanism in ("update_gaussian", "post_training_gaussian", *LAPLACES)
        ],
    ),
    "per_client_needs_target": (
        "dp.target_epsilon",
        [{"mechanism": "dp_sgd", "calibrate": "per_client", "noise_multiplier": 1.0}],
    ),
    "cap_needs_noise": (
        "budget.max_epsilon",
        [{**none, "budget": {"max_epsilon": 1.0}} for none in NO_NOISE],
    ),
    "no_target_against_trusted_server": (
        "dp.target_adversary=server",
        [{**CENTRAL, "target_epsilon": 1.0, "target_adversary": "server"}],
    ),
    "release_cap_needs_cyclic": (
        "budget.max_releases",
        [{**CENTRAL, "budget": {"max_releases": 1}}],
    ),
    "people_are_split_by_id": ("data.stratify=false", [with_data(person="a", stratify=True)]),
    "person_sites_need_person": ("data.person", [with_data(person_sites=2)]),
    "shared_people_have_one_target": (
        "dp.client_epsilon",
        [with_data(person="a", person_sites=2) | {"target_epsilon": 8, "client_epsilon": {"0": 1}}],
    ),
    "only_glm_holds_none_out": ("data.test_fraction", [with_data(test_fraction=0)]),
    "glm_needs_target": ("dp.target_epsilon", [{"groups": GLM, "noise_multiplier": 1.0}]),
    "evaluation_needs_gaussian": (
        "evaluate.epsilon",
        [{"groups": SCORED, "mechanism": name, "laplace_scale": 1.0} for name in LAPLACES],
    ),
    "evaluation_is_outside_budget": ("budget", [{"groups": SCORED, "budget": {"max_epsilon": 9}}]),
    "cohort_exceeds_clients": ("clients.per_round=13", [{"clients": {"per_round": 13}}]),
    "min_replies_exceeds_cohort": ("dp.min_replies=5", [{"min_replies": 5}]),
}


def plan(**settings):
    return plan_for([8] * 12, per_round=4, **settings)


@pytest.mark.parametrize("name", sorted(REFUSALS.keys() | REFUSED.keys()))
def test_every_refusal_fires_and_says_why(name):
    key, cases = REFUSED[name]
    wording = max(re.split(r"\{.*?\}", REFUSALS[name].message), key=len)
    for settings in cases:
        with pytest.raises(InputError) as refusal:
            plan(**settings)
        assert key in str(refusal.value)
        assert wording in str(refusal.value)


@pytest.mark.parametrize(
    "settings",
    [
        *({"mechanism": mechanism, "laplace_scale": 1.0} for mechanism in LOCAL_ONLY),
        {"trust": "distributed", "min_replies": 4},
        {"trust": "distributed", **SKELLAM},
        {"mechanism": "dp_sgd"},
        *SHARED_STEPS,
        {**CENTRAL, **ADAPTIVE, "clients": {"sampling": "cyclic"}},
        {**CENTRAL, "bands": 3},
        {**CENTRAL, "bands": 3, "correlation": "optimised"},
        {**CENTRAL, "bands": 300, **BLT},
        {**CENTRAL, "bands": 3, "budget": {"max_releases": 1, "period_rounds": 2}},
    ],
)
def test_the_neighbours_of_refused_settings_have_a_guarantee(settings):
    assert 0 < plan(**settings).planned().public.epsilon < 1000


def test_the_count_of_adaptive_clipping_may_not_take_all_the_noise():
    with pytest.raises(InputError, match=r"dp\.adaptive\.count_std"):
        plan(**CENTRAL, noise_multiplier=2.0, adaptive={"enabled": True, "count_std": 1.0})


def test_noise_that_would_overflow_is_refused():
    with pytest.raises(InputError, match="overflow"):
        plan(noise_multiplier=1e20, clipping_norm=1e20)


@pytest.mark.parametrize(
    "override",
    [
        "dp.noise_multiplier=-1",
        "dp.noise_multiplier=nan",
        "dp.laplace_scale=-1",
        "dp.clipping_norm=inf",
        "dp.clipping_norm=0",
        "dp.delta=1",
        "dp.target_epsilon=0",
        "dp.secure_rng=2",
        "budget.max_epsilon=inf",
        "dp.noise_multipler=1",
        "+dp.noise_multipler=1",
    ],
)
def test_config_never_fails_open(override):
    with pytest.raises(InputError, match=override.lstrip("+").partition("=")[0]):
        load_config([override])


def test_a_sum_that_was_not_masked_is_called_simulated():
    distributed = plan(trust="distributed")
    assert any("was simulated" in c for c in caveats_for(distributed, masked=False))
    assert not any("was simulated" in c for c in caveats_for(distributed, masked=True))


def test_whatever_reveals_the_size_of_a_poisson_cohort_is_marked():
    assert "seconds, replies" in caveats_for(plan(**CENTRAL), masked=False)[-1]
