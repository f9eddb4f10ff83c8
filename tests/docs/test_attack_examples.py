"""The attacks that docs/audit.md shows, run as a reader would."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from command_line import fl_dp as fl_dp
from docs.manual import ROOT, blocks_of
from PIL import Image

pytestmark = [pytest.mark.slow, pytest.mark.by_rules]


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        path = ROOT / "examples" / f"{name}.py"
        assert not re.search(r"(from|import) fl_dp\.", path.read_text()), "Use public names."
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(path), run_name="__main__")

    return run


def test_noise_lets_a_backdoor_past_the_median(example):
    results = example("backdoor")["results"]
    fooled = {case: share for case, (_, share) in results.items()}
    assert min(accuracy for accuracy, _ in results.values()) > 0.7
    assert max(fooled["No DP", 0, "median"], fooled["ε = 8", 0, "median"]) < 0.05
    assert fooled["No DP", 4, "median"] < 0.1 < 0.5 < fooled["No DP", 1, "mean"]
    assert fooled["ε = 8", 4, "median"] > 0.8


@pytest.mark.usefixtures("fixed_noise")
def test_an_image_is_recovered_unless_there_is_noise(example, fl_dp, capsys):
    clipped, *noised = example("recover_image", "found.png")["likeness"].values()
    assert clipped > 0.99 and clipped > noised[0] > noised[1] > 0.5
    assert max(map(abs, noised[2:])) < 0.15
    with Image.open("found.png") as picture:
        assert np.asarray(picture).std() > 0
    # It works out the ε by itself.
    shown = re.search(r"Noise 0.125, ε ≤ (\d+)", capsys.readouterr().out)[1]
    stated = fl_dp("epsilon rounds=1 clients.count=1 dp.noise_multiplier=0.125 --json").out
    assert 0 <= int(shown) - json.loads(stated)["privacy"]["server"]["epsilon"] < 1


def test_the_pages_overfitted_model_gives_its_members_away(fl_dp):
    (block,) = (block for block in blocks_of("audit.md") if block.is_excused)
    for line in block.text.splitlines():
        assert fl_dp(shlex.join(shlex.split(line)[1:])).code == 0
    (path,) = Path("outputs").rglob("membership.json")
    (row,) = (r for r in json.loads(path.read_text())["rates"] if r["false_positive_rate"] == 0.01)
    assert row["true_positives_interval"][0] > 0.05 and row["false_positives"] < 0.015
