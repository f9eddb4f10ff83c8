import pytest
from privacy.plans import plan_for

from fl_dp.privacy.accounting import PrivacyLoss
from fl_dp.privacy.spending import SampledClients

MEASURES = [
    lambda loss: loss.epsilon(1e-5),
    lambda loss: loss.advantage(),
    lambda loss: float(loss.true_positive_rate(0.01)),
]


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize(
    "samplings",
    [
        ((1.0, 1), (0.4, 2), (0.2, 5), (0.1, 10), (0.05, 20)),
        ((0.3, 1), (0.2, 5), (0.19, 40), (0.1, 41), (0.05, 42)),
        ((0.3, 1), (0.2, 2), (0.1, 3), (0.09, 200)),
    ],
)
def test_pruning_finds_the_same_worst_client_as_trying_all(samplings, measure):
    losses = [PrivacyLoss.gaussian(1.5, *sampling) for sampling in samplings]
    assert SampledClients(1.5, samplings).worst(measure) == max(losses, key=measure)


@pytest.mark.parametrize("sizes", [(32, 320), (20, 64, 100, 700, 3000)])
def test_each_figure_is_the_greatest_among_the_clients(sizes):
    def figures(sizes):
        stated = plan_for(sizes, mechanism="dp_sgd", noise_multiplier=0.4).planned().server
        return {"epsilon": stated.epsilon, **stated.risk()}

    alone = [figures([size]) for size in sizes]
    assert figures(sizes) == {key: max(each[key] for each in alone) for key in alone[0]}
    assert figures(sizes) not in alone
