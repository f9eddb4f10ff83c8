"""`fl_dp.run` leaves the program that calls it as it was."""

import logging
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from experiments.runs.run_cases import SMALL, examples, tiny_model


@pytest.mark.slow
@pytest.mark.parametrize("first", ["fl_dp", "caller"])
def test_a_callers_hydra_app_is_untouched(tmp_path, first):
    command = [sys.executable, Path(__file__).with_name("callers_app.py"), first]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "raised InputError" in ended.stdout and "raised RunError" in ended.stdout


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_caller_without_gradients_still_gets_training(run, mode):
    expected = run(SMALL, model=tiny_model(), train_data=examples(54, 0))
    with mode():
        result = run(SMALL, model=tiny_model(), train_data=examples(54, 0))
        assert not torch.is_grad_enabled()
    torch.testing.assert_close(result.state_dict, expected.state_dict, rtol=0, atol=0)
    assert not torch.equal(result.state_dict["0.weight"], tiny_model()[0].weight)


def test_a_default_of_float64_is_kept_and_trains(run):
    torch.set_default_dtype(torch.float64)
    try:
        result = run(SMALL, train_data=examples(54, 0))
        assert (result.status, torch.get_default_dtype()) == ("finished", torch.float64)
    finally:
        torch.set_default_dtype(torch.float32)


def test_whatever_changed_in_a_failed_run_is_put_back(run):
    logger = logging.getLogger("callers")

    def state():
        draws = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().tolist()
        modes = torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()
        return str([draws, modes, logger.level, sys.path])

    def meddle(row):
        random.random(), np.random.rand(), torch.rand(1)
        torch.set_num_threads(torch.get_num_threads() + 1)
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        logger.setLevel(logging.ERROR)
        sys.path.append("elsewhere")
        raise ZeroDivisionError

    before = state()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(SMALL, train_data=examples(54, 0), on_round=meddle)
    assert state() == before
