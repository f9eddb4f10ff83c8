import pytest
import torch
from gpu.pretend_gpu import pretended_gpu


@pytest.fixture
def on_gpu(run, request):
    """`run` on a pretended GPU or, under `make test-gpu`, on the real one."""

    def placed(overrides="", *, strays=False, **given):
        if request.config.getoption("--gpu"):
            return run(f"{overrides} device=cuda", **given)
        with pretended_gpu() as faults:
            result = run(f"{overrides} device=cuda", **given)
        # Also those that a fallback has hidden.
        assert bool(faults) == strays, faults
        return result

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield placed
