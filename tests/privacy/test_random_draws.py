import secrets

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from privacy.plans import plan_for
from scipy import stats

from fl_dp.base.machine import threads
from fl_dp.privacy import randomness
from fl_dp.privacy.drawing import draw_on
from fl_dp.privacy.mechanism import key_torch
from fl_dp.privacy.noise import Gaussian
from fl_dp.privacy.randomness import SecureStream, SeededStream, Stream, seeded_generator

# Secure draws cannot be seeded, so each check allows one false alarm in a billion.
UNLIKELY = 1e-9


class Scripted(Stream):
    """Gives each of `values` for one call, and then one half."""

    def __init__(self, *values):
        self._values = iter(values)

    def uniform(self, size):
        return np.full(size, next(self._values, 0.5))

    normal = None


@pytest.fixture(params=["seeded", "secure"])
def stream(request):
    return (
        SeededStream(seeded_generator(0, "test")) if request.param == "seeded" else SecureStream()
    )


def test_draws_have_their_distributions(stream):
    normal = stream.normal(100_001)
    assert stats.kstest(normal, "norm").pvalue > UNLIKELY
    assert abs(np.corrcoef(normal[:50_000], normal[50_001:])[0, 1]) < 0.03
    assert stats.kstest(stream.laplace(100_000), "laplace").pvalue > UNLIKELY


def test_a_poisson_sample_includes_each_member_independently(stream):
    included = np.zeros((3000, 20))
    for row in included:
        row[stream.poisson_sample(20, 0.2)] = 1
    assert included.mean(axis=0) == pytest.approx(0.2, abs=0.055)
    assert included.sum(axis=1).var() == pytest.approx(20 * 0.2 * 0.8, rel=0.2)


@pytest.mark.parametrize("uniform", [0.0, 2.0**-53, 1 - 2.0**-53])
def test_noise_is_finite_at_the_ends_of_the_uniform_draw(uniform):
    assert np.isfinite(Scripted(uniform, uniform).laplace(3)).all()


def test_laplace_tails_reach_beyond_what_one_uniform_draw_can_resolve():
    assert abs(Scripted(*[0.0] * 10).laplace(1)[0]) > 2 * 53 * np.log(2)


def test_secret_draws_are_aes_in_counter_mode_under_a_key_from_the_system(monkeypatch):
    key, first = bytes(range(16)), 2**100 + 5
    from_the_system = iter([key, first.to_bytes(16)])
    monkeypatch.setattr(secrets, "token_bytes", lambda size: next(from_the_system)[:size])
    counters = b"".join((first + number).to_bytes(16) for number in range(50))
    blocks = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)
    expected = (np.frombuffer(blocks, "<u8") >> np.uint64(11)) * 2.0**-53
    assert np.array_equal(SecureStream().uniform(100), expected)


def test_secret_normals_stay_normal_where_their_tail_is_drawn_anew(monkeypatch):
    monkeypatch.setattr(randomness, "_LAYERS", 4)
    normal = SecureStream().normal(60_000)
    assert stats.kstest(normal, "norm").pvalue > UNLIKELY
    tail = np.abs(normal[np.abs(normal) > 1.5])
    assert stats.kstest(tail, stats.truncnorm(1.5, np.inf).cdf).pvalue > UNLIKELY


def test_a_large_secret_draw_is_shared_among_threads_and_has_no_part_twice():
    with threads(3):
        normal = draw_on(Gaussian(), SecureStream(), 2**19 + 1, torch.device("cpu")).numpy()
    assert len(np.unique(normal)) > 2**19 - 3
    assert stats.kstest(normal, "norm").pvalue > UNLIKELY


def test_each_seed_purpose_client_and_round_has_its_own_stream():
    keys = [
        (seed, purpose, client, number)
        for seed in (0, 1, 2**32, 2**63)
        for purpose in ("noise", "training")
        for client in (1, 11, 2**32 + 1)
        for number in (1, 11)
    ]
    assert len({seeded_generator(*key).random() for key in keys}) == len(keys)


@pytest.mark.parametrize("secure", [False, True])
def test_only_seeded_cohorts_can_be_predicted(secure):
    plan = plan_for([1] * 200, per_round=100, trust="central", secure_rng=secure)
    first, second = (plan.sampler.cohort(1, plan.stream("cohort", 0, 1)) for _ in range(2))
    assert (first != second) == secure


def test_secure_dropout_masks_do_not_follow_from_a_seed():
    def draws():
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            key_torch(SecureStream(), torch.device("cpu"))
            return torch.rand(5000, dtype=torch.float64).numpy()

    first, second = draws(), draws()
    assert (first != second).all()
    assert stats.kstest(first, "uniform").pvalue > UNLIKELY


@pytest.mark.parametrize(("clients", "per_round"), [(10, 3), (7, 7), (12, 4), (9, 5), (5, 1)])
def test_the_cyclic_walk_keeps_its_turns_and_its_gap(clients, per_round):
    schedule, asked = plan_for([1] * clients, per_round=per_round).sampler, np.zeros((23, clients))
    for number, row in enumerate(asked, 1):
        row[schedule.cohort(number, None)] = 1
    assert (asked.sum(axis=1) == per_round).all()
    assert (asked.sum(axis=0) == schedule.turns(23)).all()
    assert asked.sum(axis=0).max() == -(-23 * per_round // clients)
    assert min(np.diff(np.flatnonzero(turns)).min() for turns in asked.T) == clients // per_round
