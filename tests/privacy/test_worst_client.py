import pytest

from fl_dp.privacy.accounting import PrivacyLoss, worst_of


@pytest.mark.parametrize(
    "samplings",
    [
        [(1.0, 1), (0.4, 2), (0.2, 5), (0.1, 10), (0.05, 20)],
        [(0.3, 1), (0.2, 5), (0.19, 40), (0.1, 41), (0.05, 42)],
        [(0.3, 1), (0.2, 2), (0.1, 3), (0.09, 200)],
    ],
)
def test_pruning_finds_the_same_worst_client_as_trying_all(samplings):
    losses = [PrivacyLoss.gaussian(1.5, *sampling) for sampling in samplings]
    assert worst_of(1.5, samplings, 1e-5) == max(losses, key=lambda loss: loss.epsilon(1e-5))
