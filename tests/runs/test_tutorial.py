import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_tutorials_commands_take_a_table_and_a_model_to_a_report(tmp_path):
    page = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
    script = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    ran = subprocess.run(
        ["sh", "-ec", script],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert ran.returncode == 0, ran.stderr
    result = json.loads((tmp_path / "outputs/private/result.json").read_text())
    assert result["balanced_accuracy"] > 0.85 and result["auc"] > 0.9
    assert 2.9 < result["privacy"]["server"]["epsilon"] <= 3
    assert "malignant" in (tmp_path / "outputs/private/report.html").read_text()
    assert (tmp_path / "outputs/sweep/report.html").exists()
    summary = (tmp_path / "outputs/sweep/summary.csv").read_text()
    assert len(list(csv.DictReader(summary.splitlines()))) >= 3
