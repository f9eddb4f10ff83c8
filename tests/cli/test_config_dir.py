import json

import pytest
from command_line import TINY, result_in


@pytest.fixture(autouse=True)
def own_configs(tmp_path):
    files = {"experiment/mine": "# @package _global_\nname: Mine", "dp/loud": "noise_multiplier: 7"}
    for name, text in files.items():
        path = tmp_path / "my conf" / f"{name}.yaml"
        path.parent.mkdir(parents=True)
        path.write_text(text)


def test_epsilon_finds_own_presets_and_choices_only_when_told(fl_dp):
    ended = fl_dp(f"epsilon {TINY} --config-dir 'my conf' +experiment=mine dp=loud --json")
    assert json.loads(ended.out)["noise_multiplier"] == 7
    assert fl_dp("epsilon dp=loud").code == 2


@pytest.mark.slow
def test_an_audit_finds_them(fl_dp, tmp_path):
    ended = fl_dp(f"audit -cd 'my conf' {TINY} +experiment=mine --canaries 100 hydra.run.dir=a")
    assert ended.code == 0 and '"Mine"' in (tmp_path / "a/audit.json").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_a_study_passes_the_folder_to_its_jobs(fl_dp, tmp_path, monkeypatch):
    monkeypatch.setattr("fl_dp.cli.study.PUBLIC_EPSILONS", (1,))
    line = f"study {TINY} --config-dir 'my conf' +experiment=mine seed=0 hydra.sweep.dir=s"
    assert fl_dp(line).code == 0
    assert [result_in(tmp_path / "s" / job)["config"]["name"] for job in "012"] == ["Mine"] * 3
    assert "Mine, No DP" in fl_dp("report s --config-dir 'my conf'").out


@pytest.mark.parametrize(
    "command", ["", "-m", "epsilon", "study", "audit", "report x", "ledger x", "policy x"]
)
def test_a_missing_folder_is_named(fl_dp, command):
    ended = fl_dp(f"{command} --config-dir absent")
    [message] = ended.err.splitlines()
    assert ended.code == 2 and "--config-dir" in message and "absent" in message
