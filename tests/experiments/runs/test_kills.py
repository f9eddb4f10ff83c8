import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_run_killed_at_random_moments_resumes_to_the_same_weights_and_epsilon(tmp_path):
    ran = subprocess.run(
        [sys.executable, "-m", "experiments.runs.kill_and_resume", tmp_path],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert ran.returncode == 0, ran.stderr[-3000:]
    rounds_at_kill = json.loads(ran.stdout.splitlines()[-1])
    assert len(rounds_at_kill) == 20 and len(set(rounds_at_kill)) >= 4
