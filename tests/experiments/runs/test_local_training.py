import numpy as np
import pytest
import torch

from fl_dp.base.config.schema import TrainConfig
from fl_dp.base.errors import InputError
from fl_dp.training.local import epoch_orders

SMALL = "rounds=2 clients.count=40 clients.per_round=5 partition=dirichlet"


def test_a_round_draws_its_examples_once_and_afresh():
    settings = TrainConfig(epochs=3, max_examples=4)
    rounds = [epoch_orders(50, settings, np.random.default_rng(seed)) for seed in range(100)]
    assert all(orders.shape == (3, 4) and len(set(orders.flat)) == 4 for orders in rounds)
    assert set(np.concatenate(rounds).flat) == set(range(50))
    assert epoch_orders(3, settings, np.random.default_rng(0)).shape == (3, 3)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "train.batch_size=200", "train.momentum=0.5"])
def test_the_engines_draw_the_same_examples(run, more):
    settings = f"{SMALL} dp=none precision=float64 train.lr=0.05 {more}"
    alone, together, uncapped = (
        run(f"{settings} {own}").state_dict
        for own in ("train.max_examples=90", "train.max_examples=90 engine=batched", "")
    )
    for name, tensor in alone.items():
        assert torch.allclose(tensor, together[name], rtol=0, atol=1e-9)
        assert not torch.allclose(tensor, uncapped[name], rtol=0, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("privacy", ["dp=update_gaussian", "dp=dp_sgd clients.per_round=1"])
def test_bfloat16_suits_any_model_but_not_a_chunk_of_clients(run, privacy):
    settings = f"{SMALL} {privacy} train.lr=0.05 finetune.freeze=[1.weight]"
    narrow, wide = (run(f"{settings} precision={each}") for each in ("bfloat16", "float32"))
    assert narrow.loss != wide.loss == pytest.approx(narrow.loss, rel=0.01)
    with pytest.raises(InputError, match="rounding would follow from its chunk"):
        run(f"{SMALL} precision=bfloat16 engine=batched")


@pytest.mark.parametrize(("schedule", "rates"), [("linear", 2.5), ("cosine", 2.5), ("constant", 4)])
def test_the_local_rate_falls_over_each_rounds_steps(run, schedule, rates):
    model = torch.nn.Linear(1, 1, bias=False)
    pairs = [(torch.ones(1), 0.0)] * 4
    settings = f"train.schedule={schedule} train.batch_size=1 train.lr=1 dp=none rounds=2"
    result = run(
        f"{settings} clients.count=1 server.lr=1 server.momentum=0 task=regression",
        model=model,
        train_data=pairs,
        test_data=pairs,
        loss=lambda outputs, labels: outputs.mean(),
    )
    assert (model.weight - result.state_dict["weight"]).item() == pytest.approx(2 * rates)
