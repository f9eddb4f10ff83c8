import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


def run_blocks(page, language, command, folder):
    text = (Path(__file__).parents[3] / page).read_text()
    script = "".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    ran = subprocess.run(
        [*command, script],
        cwd=folder,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert ran.returncode == 0, ran.stderr


@pytest.mark.slow
def test_the_tutorial_takes_data_and_a_model_to_a_report(tmp_path):
    run_blocks("docs/tutorial.md", "python", [sys.executable, "-c"], tmp_path)
    run_blocks("docs/tutorial.md", "sh", ["sh", "-ec"], tmp_path)
    for name in ("hospitals", "private"):
        result = json.loads((tmp_path / "outputs" / name / "result.json").read_text())
        assert result["balanced_accuracy"] > 0.85 and result["auc"] > 0.9
        assert 2.9 < result["privacy"]["server"]["epsilon"] <= 3
    assert (tmp_path / "outputs/hospitals/report.html").exists()
    assert "malignant" in (tmp_path / "outputs/private/report.html").read_text()
    assert (tmp_path / "outputs/sweep/report.html").exists()
    summary = (tmp_path / "outputs/sweep/summary.csv").read_text()
    assert len(list(csv.DictReader(summary.splitlines()))) >= 3


@pytest.mark.slow
def test_the_python_on_the_page_on_extending_runs(tmp_path):
    run_blocks("docs/extending.md", "python", [sys.executable, "-c"], tmp_path)
    results = [json.loads(path.read_text()) for path in tmp_path.rglob("result.json")]
    assert [result["status"] for result in results] == ["finished"] * 4
