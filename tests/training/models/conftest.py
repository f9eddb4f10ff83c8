import copy

import pytest
import torch
from training.models.plain_loops import NOISELESS, ONE_CLIENT

RATE = 0.1


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def one_step(run):
    """A run of one batch, which must move the weights as `backward` on `loss_of(model)` does."""

    def checked(model, rows, loss_of, way="none", more="", **given):
        plain = copy.deepcopy(model).train()
        # The copy of a scripted model has weights that are no leaves.
        weights = dict(plain.named_parameters())
        for weight in weights.values():
            weight.requires_grad and weight.retain_grad()
        loss_of(plain).backward()
        settings = f"{ONE_CLIENT} {NOISELESS[way]} train.lr={RATE} train.batch_size={len(rows)}"
        result = run(f"{settings} {more}", model=model, train_data=rows, test_data=rows, **given)
        for name, weight in weights.items():
            wanted = weight if weight.grad is None else weight - RATE * weight.grad.to_dense()
            assert torch.allclose(result.state_dict[name], wanted, atol=1e-5), name
        return result

    return checked
