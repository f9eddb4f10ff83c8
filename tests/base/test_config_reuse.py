"""A merge that is kept gives what Hydra gives afresh."""

import shutil
from contextlib import chdir

import pytest

from fl_dp.base.config import compose
from fl_dp.base.config.compose import config_and_folder, load_config
from fl_dp.base.errors import InputError


def outcome(overrides, config_dir=None):
    try:
        return config_and_folder(["hydra.run.dir=here", *overrides.split()], config_dir)
    except InputError as error:
        return str(error)


@pytest.mark.slow_except(every=5)
@pytest.mark.parametrize(
    "overrides",
    [
        "dp.noise_multiplier=3 dp=dp_sgd",
        "dp=none dp=dp_sgd rounds=2 rounds=3",
        "rounds=7 +experiment=silos model=mlp",
        "features=scattering task=regression",
        "model=custom model._target_=a.b +model.width=3 ++model.depth=[1,2]",
        "dp={noise_multiplier:3} dp.noise_multiplier=4",
        "dp.noise_multiplier=4 dp={noise_multiplier:3}",
        "train.lr=4 train={lr:3} dp.client_epsilon={north:1}",
        "~dp.secure_rng ~task",
        "dp.noise_multiplier=${rounds} rounds=2",
        "seed=3 hydra.run.dir=${hydra.job.override_dirname}",
        "hydra.job.name=mine hydra/launcher=joblib",
        "dp.nois_multiplier=1",
        "dp.secure_rng=2",
        "dp=gauss",
        "dp=none,dp_sgd",
        "seed=1,2",
        "experiment=silos",
        "+rounds=2",
        "+name=mine +dp.delta=0.1 ++seed=2",
        "+train.lr=2",
        "+data.ignore=[a] data.ignore=[b]",
        "rounds.deep=1",
        "seed@elsewhere=1",
        "dp@elsewhere=none",
        "rounds=(",
    ],
)
def test_a_config_is_hydras_own_whatever_came_before(overrides, tmp_path):
    # With a folder of the user's, nothing is kept.
    afresh = outcome(overrides, tmp_path)
    assert outcome(overrides) == afresh
    outcome(f"{overrides} dp.delta=0.1 +model.stray=1 ~train.lr")
    assert outcome(overrides) == afresh


def test_a_config_dir_is_searched_before_the_users_own_search_path(tmp_path):
    first, second = tmp_path / "it's, first", tmp_path / "second"
    for folder, name, rounds in ((first, "both", 1), (second, "both", 2), (second, "one", 3)):
        (folder / "experiment").mkdir(parents=True, exist_ok=True)
        preset = folder / "experiment" / f"{name}.yaml"
        preset.write_text(f"# @package _global_\nrounds: {rounds}\n")
    searched = f"hydra.searchpath=['file://{second}']"
    assert load_config([searched, "+experiment=both"], first).rounds == 1
    assert load_config([searched, "+experiment=one"], first).rounds == 3


def test_each_run_gets_a_new_folder():
    assert config_and_folder()[1] != config_and_folder()[1]


@pytest.mark.slow
def test_an_edited_file_and_a_changed_surrounding_count(tmp_path, monkeypatch):
    conf = shutil.copytree(compose.CONF_DIR, tmp_path / "conf")
    monkeypatch.setattr(compose, "CONF_DIR", conf)
    preset = conf / "experiment" / "mine.yaml"
    for rounds in (3, 4):
        preset.write_text(f"# @package _global_\nrounds: {rounds}\n")
        assert load_config("+experiment=mine").rounds == rounds
    preset.write_text("# @package _global_\nhydra:\n  run:\n    dir: ${hydra.runtime.cwd}\n")
    for folder in (tmp_path, conf):
        with chdir(folder):
            assert config_and_folder("+experiment=mine")[1].samefile(folder)
