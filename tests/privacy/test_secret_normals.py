"""Secret normals have the right law, and none is handed out twice."""

import copy
import os
import pickle
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

from fl_dp.privacy import randomness
from fl_dp.privacy.randomness import SecureStream, SecureStreamAhead

# Secure draws cannot be seeded, so each check allows one false alarm in a billion.
UNLIKELY = 1e-9
ZIGGURAT = randomness._ziggurat(randomness._LAYERS)


def curve(x):
    return np.exp(-0.5 * x**2)


def test_the_layers_have_equal_areas_and_their_corners_lie_on_the_curve():
    rights = ZIGGURAT.scales[:-1] * 2.0**63
    heights = np.sqrt(np.pi / 2) / randomness._LAYERS / rights
    np.testing.assert_allclose(np.cumsum(heights), curve(rights), rtol=1e-13)
    assert np.isnan(ZIGGURAT.scales[-1]) and len(rights) < randomness._LAYERS


def test_the_boxes_hold_the_very_area_of_the_layers_that_do_not_fit():
    left, width, bottom, height = ZIGGURAT.boxes[1:].T
    np.testing.assert_allclose([bottom, bottom + height], curve(np.array([left + width, left])))
    under = np.sqrt(2 * np.pi) * (stats.norm.sf(left) - stats.norm.sf(left + width))
    tail = np.sqrt(2 * np.pi) * stats.norm.sf(ZIGGURAT.boxes[0, 0])
    missing = 1 - (len(ZIGGURAT.scales) - 1) / randomness._LAYERS
    assert (under - bottom * width).sum() + tail == pytest.approx(
        missing * np.sqrt(np.pi / 2), 1e-9
    )


def assert_counts_fit(draws, edges, shares):
    counts = np.histogram(draws, edges)[0]
    assert counts.sum() == len(draws)
    assert stats.chisquare(counts, shares / shares.sum() * len(draws)).pvalue > UNLIKELY


@pytest.mark.parametrize("layers", [4, 2**11])
def test_they_are_normal_far_into_both_tails(monkeypatch, layers):
    monkeypatch.setattr(randomness, "_LAYERS", layers)
    edges = np.array([-np.inf, *np.linspace(-3.6, 3.6, 145), np.inf])
    assert_counts_fit(SecureStream().normal(2**20 + 3), edges, np.diff(stats.norm.cdf(edges)))


def test_draws_outside_the_layers_make_up_what_those_lack():
    rights, edges = ZIGGURAT.scales[:-1] * 2.0**63, np.array([*np.linspace(0, 4.8, 97), np.inf])
    in_layers = np.minimum(edges[:, None] / rights, 1).sum(axis=1) / randomness._LAYERS
    draws = SecureStream()._uncovered(ZIGGURAT, 2**20)
    assert_counts_fit(np.abs(draws), edges, np.diff(2 * stats.norm.cdf(edges) - in_layers))


def test_the_tail_has_no_end():
    class Unlucky(SecureStream):
        def uniform(self, size):
            return np.zeros(size)

        def exponential(self, size):
            return np.array([200.0, 2000.0])

    assert Unlucky()._uncovered(ZIGGURAT, 1) < -50


def test_a_draw_near_zero_has_more_digits_than_one_near_one():
    draws = np.abs(SecureStream().normal(2**18))
    assert (draws[draws < 2**-4] % 2**-53 != 0).mean() > 0.9


@pytest.fixture(params=["plain", "ahead"])
def stream(request):
    with ThreadPoolExecutor(1) as helper:
        made = SecureStream() if request.param == "plain" else SecureStreamAhead(helper, 1000)
        made.normal(10)
        yield made


def assert_all_differ(*draws):
    values = np.concatenate(draws)
    assert len(np.unique(values)) == len(values) and np.isfinite(values).all()


def test_draws_of_any_sizes_differ(stream):
    sizes = [0, 1, 300, 300, 300, 300, 1000, 1001, 999, 2]
    draws = [stream.normal(size) for size in sizes]
    assert [len(each) for each in draws] == sizes
    assert_all_differ(*draws)


def test_no_copy_repeats_a_draw(stream):
    copies = copy.copy(stream), copy.deepcopy(stream), pickle.loads(pickle.dumps(stream))
    assert_all_differ(*(each.normal(400) for each in (stream, *copies) for _ in range(3)))


def test_no_thread_repeats_a_draw(stream):
    with ThreadPoolExecutor(3) as others:
        theirs = others.map(stream.normal, [100] * 30)
        assert_all_differ(*(stream.normal(100) for _ in range(30)), *theirs)


@pytest.mark.slow
def test_no_fork_repeats_a_draw(stream):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, np.concatenate([stream.normal(400) for _ in range(5)]).tobytes())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        theirs = np.frombuffer(pipe.read())
    os.waitpid(child, 0)
    assert len(theirs) == 2000
    assert_all_differ(theirs, *(stream.normal(400) for _ in range(5)))


def test_an_interrupted_wait_repeats_no_draw(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as helper:
        stream = SecureStreamAhead(helper, 100)
        before = stream.normal(70)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Future, "result", interrupt)
            stream.normal(70)
        assert_all_differ(before, *(stream.normal(30) for _ in range(9)))
