"""A key that the user set and that has no effect is named. Runs show which keys have one."""

import re
import shlex
from functools import cache

import numpy as np
import pytest
import torch
from command_line import fl_dp as fl_dp
from command_line import result_in
from torch import nn
from torch.utils.data import TensorDataset

import fl_dp as package
from fl_dp.base.config.compose import load_config, override_list
from fl_dp.base.config.requested import Asked
from fl_dp.base.config.schema import CHOICES_KEYS, DEFAULTS, GROUP_KEYS
from fl_dp.federation.unused_keys import CAUSES, CAUSES_IN_DATA, without_unused_keys
from fl_dp.results.report.comparison import compare
from fl_dp.results.report.reading import find_runs, read_run

SMALL = "rounds=3 report=false dp.secure_rng=false"
# Eight clients are too few to prepare privately.
FEW = "data.prepare=exact model=linear clients.count=8 clients.per_round=4"
ARRAYS = f"data=file data.path=rows.npz {FEW}"
TABLE = f"data=file data.path=rows.csv data.label=y {FEW}"
DIGITS = "model=linear clients.count=8 clients.per_round=1 train.batch_size=500"
NOISE = f"{ARRAYS} dp.noise_multiplier=0.1 dp.clipping_norm=0.1"
NONE = f"{ARRAYS} dp=none"
STEPS = f"{NONE} train.batch_size=4"
CENTRAL = f"{NOISE} dp.trust=central clients.sampling=cyclic"
ADAPTIVE = f"{CENTRAL} dp.adaptive.enabled=true"
LAPLACE = f"{ARRAYS} dp=update_laplace dp.laplace_scale=0.1"
SGD = f"{ARRAYS} dp=dp_sgd"
TRIMMED = f"{NONE} algorithm=trimmed_mean"
LORA = "model=huggingface finetune.lora.rank=2"
# Each setting, with where it changes a run, and then where it does not.
CHANGES_A_RUN = {
    "seed=1": [NONE],
    "rounds=2": [NONE],
    "eval_every=2": [NONE],
    "precision=float64": [NONE],
    "data.normalize=false": [NONE],
    "data.validation=0.3": [NONE],
    "data.label=a": [f"{TABLE} task=regression", DIGITS],
    "data.ignore=[a]": [TABLE, DIGITS],
    "data.categorical=[c]": [TABLE, NONE],
    "data.groups=[c]": [TABLE, NONE],
    "data.classes=4": [TABLE],
    "data.classes=3": [NONE, f"{NONE} task=regression", DIGITS],
    "data.test_fraction=0.4": [NONE, f"{NONE} data.test_path=more.npz", DIGITS],
    "data.test_path=more.npz": [NONE, DIGITS],
    "data.stratify=true": [NONE, f"{NONE} data.test_path=more.npz"],
    "partition=shards": [NONE],
    "partition.alpha=0.1": [f"{NONE} partition=dirichlet", NONE, f"{NONE} partition=shards"],
    "partition.shards_per_client=1": [f"{NONE} partition=shards", NONE],
    "model=mlp": [NONE],
    "task=regression": [NONE],
    "algorithm=trimmed_mean": [f"{NONE} clients.count=10 clients.per_round=all", NOISE],
    "algorithm=median": [NOISE, f"{NOISE} clients.per_round=2"],
    "algorithm.trim=0.24": [f"{TRIMMED} clients.per_round=5", TRIMMED],
    "clients.count=5": [NONE],
    "clients.per_round=2": [NONE],
    "clients.sampling=poisson": [NONE],
    "clients.dropout=0.5": [NONE],
    "train.epochs=2": [NONE, f"{NONE} train.steps=3"],
    "train.steps=2": [NONE],
    "train.weight_decay=0.1": [NONE],
    "train.round_schedule=cosine": [NONE, f"{NONE} rounds=1"],
    "train.batch_size=2": [NONE],
    "train.lr=0.1": [NONE],
    "train.optimizer=adam": [NONE],
    "train.momentum=0.5": [STEPS, f"{STEPS} train.optimizer=adam", NONE, SGD],
    "personal.layers=[1.bias]": [NONE],
    "train.proximal_mu=0.5": [STEPS, NONE],
    "train.schedule=linear": [f"{NONE} train.steps=2", NONE, f"{STEPS} train.steps=1"],
    "train.max_examples=14": [f"{NONE} clients.count=4", NONE],
    "server.lr=1": [NONE],
    "server.momentum=0": [NONE],
    "server.optimizer=adam": [NONE],
    "server.schedule=linear": [NONE],
    "server.averaging=0.5": [NONE],
    "dp=dp_sgd": [NOISE],
    "dp.trust=distributed": [NOISE, NONE],
    "dp.trust=central": [NONE, f"{NONE} clients.sampling=cyclic"],
    "dp.clipping_norm=0.01": [NOISE, NONE],
    "dp.clip_scope=per_layer": [NOISE, NONE],
    "dp.noise_multiplier=2": [NOISE, NONE, LAPLACE, f"{ARRAYS} dp.target_epsilon=3"],
    "dp.laplace_scale=2": [LAPLACE, NOISE, NONE, f"{LAPLACE} dp.target_epsilon=3"],
    "dp.delta=1e-6": [NOISE, NONE, LAPLACE],
    "dp.target_epsilon=3": [ARRAYS],
    "dp.target_adversary=server": [ARRAYS, NOISE, NONE],
    "dp.min_replies=4": [f"{NOISE} clients.dropout=0.4", f"{CENTRAL} clients.dropout=0.4"],
    "dp.adaptive.enabled=true": [CENTRAL, NONE],
    "dp.adaptive.quantile=0.9": [ADAPTIVE, CENTRAL, NONE],
    "dp.adaptive.lr=1": [ADAPTIVE, CENTRAL],
    "dp.adaptive.count_std=3": [ADAPTIVE, CENTRAL],
    "dp.colluders=2": [f"{NOISE} dp.trust=distributed", NOISE],
    "dp.bits=12": [f"{NOISE} dp.trust=distributed", CENTRAL],
    "dp.bands=2": [CENTRAL, NONE, f"{CENTRAL} dp.correlation=blt"],
    "dp.correlation=optimised": [f"{CENTRAL} dp.bands=2", CENTRAL, NONE],
    "dp.secure_rng=true": [NOISE],
    "dp.calibrate=per_client": [SGD, ARRAYS, f"{SGD} dp.noise_multiplier=1"],
    "dp.client_epsilon={0:1}": [f"{SGD} dp.target_epsilon=4"],
    "budget.max_epsilon=1": [NOISE],
    "budget.max_releases=1": [NONE],
    "budget.period_rounds=1": [f"{NONE} budget.max_releases=1", NONE],
    "projection.population=1000": [NOISE],
    "projection.per_round=10": [f"{NOISE} projection.population=1000"],
}
# Likewise, but their effect takes more than these small runs, or lies outside the result.
HEEDED = {
    "personal.epochs=1": [""],
    "personal.lr=0.1": ["personal.epochs=1", ""],
    **{each: [""] for each in ("name=a", "report=false", "compare_sites=true", "resume=a")},
    **{each: [""] for each in ("engine=batched", "device=cpu", "data=mnist", "noise=custom")},
    **{each: [""] for each in ("features=scattering", "finetune.weights=a", "finetune.freeze=a")},
    **{f"data.{key}=a": ["data=file"] for key in ("path", "client", "schema", "text")},
    "data.root=a": ["data=mnist", NONE, DIGITS],
    "data.subset=a": ["data=huggingface", NONE],
    "data.split=clients": ["data=file", DIGITS],
    "data.decimal=comma": ["data=file", NONE],
    "data.header=false": ["data=file", NONE],
    "data.columns=[a]": ["data=file", NONE],
    "data.missing=drop": ["data=file", NONE, DIGITS],
    "data.image_size=8": ["data=file", TABLE],
    "data.channels=3": ["data=file", TABLE],
    "data.max_length=8": ["data=file", TABLE],
    "model.pretrained=a": ["model=huggingface"],
    "model.revision=a": ["model=huggingface"],
    "model.batch_norm=freeze": ["model=custom", NONE],
    "model.dropout=false": ["model=huggingface"],
    "finetune.lora.rank=2": ["model=huggingface"],
    "finetune.lora.alpha=2": [LORA, NONE],
    "finetune.lora.targets=[a]": [LORA, NONE],
    "finetune.lora.freeze_a=true": [LORA, NONE],
    "flower.address=localhost:1": ["engine=flower", NONE],
    "flower.cpus=2": ["engine=flower", NONE],
    "flower.gpus=0.5": ["engine=flower", NONE],
    # This has an effect only with Datasets.
    "data.lazy=true": [None, NONE],
    "objective=loss": [NONE],
    "data.person=a": ["data=file dp=dp_sgd"],
    "data.person_sites=2": ["data=file dp=dp_sgd data.person=a"],
    "data.time=a": ["data=file task=survival"],
    "evaluate.epsilon=1": ["data=file", NONE],
    "data.prepare=exact": ["data=file"],
    "server.recalibrate=false": ["data=file"],
}
SETTINGS = CHANGES_A_RUN | HEEDED


def key_of(setting):
    return GROUP_KEYS.get(name := setting.partition("=")[0], name)


def section_of(setting, place=None):
    return {key_of(setting).rpartition(".")[0]}


def rows(count, seed=0):
    inputs = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = (tensor.numpy() for tensor in rows(120).tensors)
    np.savez("rows.npz", x=x, y=y)
    np.savez("more.npz", x=x[:30] + 1, y=y[:30])
    table = np.column_stack([x[:, :2], np.arange(120) % 3, y])
    np.savetxt("rows.csv", table, "%g", ",", header="a,b,c,y", comments="")


def run(*settings, **given):
    # Hydra takes one choice of a group, and the last value of a key.
    words = {word.partition("=")[0]: word for word in shlex.split(" ".join([SMALL, *settings]))}
    return package.run([*words.values()], **given)


@cache
def plain_run(place):
    """Many settings are compared with the same run, and every test has the same files."""
    return run(place)


def idle(record):
    return [note["values"]["key"] for note in record["notes"] if note["code"] == "idle"]


def outcome(result):
    epsilons = [stated["epsilon"] for stated in result.privacy.values()]
    scored = [row["loss"] is not None for row in result.metrics]
    weights = torch.cat([tensor.flatten() for tensor in result.state_dict.values()])
    return weights, [epsilons, scored, result.per_client, result.per_group]


def are_alike(one, other):
    (weights, figures), (others, other_figures) = outcome(one), outcome(other)
    if (weights.shape, weights.dtype) != (others.shape, others.dtype):
        return False
    return torch.allclose(weights, others, atol=1e-6) and figures == other_figures


def test_every_key_is_tried_here_and_every_cause_names_keys():
    keys = {*DEFAULTS, *GROUP_KEYS.values(), *(k for keys in CHOICES_KEYS.values() for k in keys)}
    assert keys == set(map(key_of, SETTINGS))
    keys |= {"hydra.run.dir", "hydra.sweep.dir", "task._target_", "noise._target_"}
    keys |= {"model._target_", "features._target_", "algorithm._target_"}
    for cause in (*CAUSES, *CAUSES_IN_DATA):
        for pattern in (each for each in cause.keys.split() if each[0] != "!"):
            assert any(re.fullmatch(pattern.replace("*", ".*"), key) for key in keys)


@pytest.mark.slow_except(first_with=section_of)
@pytest.mark.parametrize("setting", CHANGES_A_RUN)
def test_a_key_that_changes_the_run_is_not_named(setting):
    place = CHANGES_A_RUN[setting][0]
    result = run(place, setting)
    assert key_of(setting) not in idle(result.record)
    # Equal clients get equal noise either way.
    assert not are_alike(result, plain_run(place)) or setting == "dp.calibrate=per_client"


@pytest.mark.parametrize("setting", [each for each in HEEDED if HEEDED[each][0] is not None])
def test_nor_is_any_other_key_where_it_is_heeded(setting):
    overrides = override_list(f"{HEEDED[setting][0]} {setting}")
    config = load_config(overrides)
    assert without_unused_keys(config, Asked(overrides)) == (config, {})


@pytest.mark.slow_except(first_with=section_of)
@pytest.mark.parametrize(
    ("setting", "place"), [(each, place) for each in SETTINGS for place in SETTINGS[each][1:]]
)
def test_a_key_that_changes_nothing_is_named(setting, place):
    result = run(place, setting)
    assert key_of(setting) in idle(result.record)
    name = setting.partition("=")[0]
    assert any(line.startswith(f"{name}=") and "no effect" in line for line in result.warnings)
    plain = plain_run(place)
    # A rule other than a sum states the server's ε for both adversaries.
    assert are_alike(result, plain) or (
        name == "algorithm" and result.loss == pytest.approx(plain.loss)
    )


def test_a_folder_has_no_revision(tmp_path):
    overrides = ["model=huggingface", f"model.pretrained={tmp_path}", "model.revision=v1"]
    config, notes = without_unused_keys(load_config(overrides), Asked(overrides))
    assert [*notes] == ["model.revision"] and config.model.get("revision") is None


@pytest.mark.slow
def test_objects_from_python_leave_keys_idle():
    given = {"model": nn.Linear(3, 2), "train_data": [rows(9, n) for n in range(4)]}
    settings = "model=cnn partition=dirichlet data.label=y data.normalize=true data.max_length=9"
    named = ["model.name", "partition.name", "data.label", "data.normalize", "data.max_length"]
    first = run(settings, "data.lazy=true", **given)
    assert sorted(idle(first.record)) == sorted(named)
    again = run(settings, f"data.lazy=true resume={first.folder} rounds=4", **given)
    assert again.rounds_completed == 4 and sorted(idle(again.record)) == sorted(named)


@pytest.mark.parametrize(
    "settings",
    [
        *(f"{NONE} dp.target_epsilon=3", f"{NONE} budget.max_epsilon=3"),
        f"{ARRAYS} dp.noise_multiplier=0 dp.target_epsilon=3",
        f"{ARRAYS} dp.trust=central dp.target_adversary=server",
        f"{ARRAYS} dp.client_epsilon={{0:1}}",
        *(
            "data.path=rows.csv",
            "data.client=c",
            f"{NONE} data.schema=a",
        ),
    ],
)
def test_a_lone_run_is_refused_where_its_privacy_would_be_another(settings):
    with pytest.raises(ValueError, match=settings.split()[-1].partition("=")[0]):
        run(settings)


@pytest.mark.slow_except("*banded*")
@pytest.mark.parametrize(
    "settings",
    [
        "+experiment=banded_eps3 dp=none",
        "+experiment=silos dp.noise_multiplier=1",
        "+experiment=silos",
    ],
)
def test_what_a_built_in_preset_set_is_not_named_and_it_resumes(settings):
    first = run(ARRAYS, settings, "engine=inprocess compare_sites=false")
    assert idle(first.record) == []
    assert run(ARRAYS, settings, f"engine=inprocess resume={first.folder}").loss == first.loss


@pytest.mark.slow
def test_what_a_preset_of_the_users_set_is_named(fl_dp, tmp_path):
    (tmp_path / "mine" / "experiment").mkdir(parents=True)
    preset = "# @package _global_\npartition:\n  alpha: 0.1\ndp:\n  target_epsilon: 3\n"
    (tmp_path / "mine" / "experiment" / "a.yaml").write_text(preset)
    line = f"--config-dir mine +experiment=a {SMALL} {ARRAYS}"
    assert "partition.alpha=0.1 has no effect" in fl_dp(line).err
    assert fl_dp(f"{line} dp=none").code == 2
    ended = fl_dp(f"-m {line} partition=iid,dirichlet")
    assert ended.code == 0 and "no effect" not in ended.err


@pytest.mark.slow
@pytest.mark.parametrize(
    "sweep",
    [
        "partition=iid,dirichlet partition.alpha=0.1",
        "'partition=glob([iid,dir*])' partition.alpha=0.1,1",
        "dp=none,update_gaussian dp.noise_multiplier=1",
        "dp=none,update_gaussian dp.target_epsilon=3 dp.trust=central dp.bands=2",
        "dp=update_laplace,update_gaussian dp.noise_multiplier=1 dp.laplace_scale=1",
        "dp=dp_sgd,update_gaussian dp.calibrate=per_client",
        "dp.noise_multiplier=0,1 budget.max_epsilon=100",
        "algorithm=fedavg,trimmed_mean algorithm.trim=0.3",
        "data=mnist_5k,file",
    ],
)
@pytest.mark.usefixtures("blank_figures")
def test_a_sweep_across_groups_runs_in_silence(fl_dp, tmp_path, sweep):
    shared = ARRAYS.replace("data=file", "") if sweep.startswith("data=") else ARRAYS
    ended = fl_dp(f"-m {SMALL} {shared} {sweep} hydra.sweep.dir=sweep")
    assert ended.code == 0 and "no effect" not in ended.err
    assert not compare([*map(read_run, find_runs([tmp_path / "sweep"]))]).others
    if "target_epsilon" in sweep:
        baseline, private = (result_in(tmp_path / "sweep" / job) for job in "01")
        assert baseline["config"]["clients"]["sampling"] == "cyclic"
        assert private["privacy"]["public"]["epsilon"] == pytest.approx(3, rel=0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_a_key_that_serves_no_job_of_a_sweep_is_named_or_refused(fl_dp):
    ended = fl_dp(f"-m {SMALL} {NONE} partition=iid,shards partition.alpha=0.1 hydra.run.dir=a")
    assert ended.code == 0 and ended.err.count("partition.alpha=0.1 has no effect") == 2
    assert "hydra.run.dir=a has no effect" in ended.err
    assert fl_dp(f"-m {SMALL} {NONE} dp.target_epsilon=1,3").code == 1


@pytest.mark.slow
def test_a_resumed_run_names_another_folder(fl_dp, tmp_path):
    assert "no effect" not in fl_dp(f"{SMALL} {NONE} hydra.run.dir=a").err
    assert "no effect" not in fl_dp("resume=a hydra.run.dir=./a rounds=4").err
    assert "hydra.run.dir=b has no effect" in fl_dp("resume=a hydra.run.dir=b rounds=5").err
    assert not (tmp_path / "b").exists()


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("command", ["epsilon", "tune --trials 2", "audit --canaries 100"])
def test_the_subcommands_name_idle_keys(fl_dp, command):
    ended = fl_dp(f"{command} {SMALL} {NOISE} dp.adaptive.quantile=0.9")
    assert ended.code == 0 and "dp.adaptive.quantile=0.9 has no effect" in ended.err


def test_flowers_doors_name_idle_keys():
    with pytest.warns(UserWarning, match=r"train\.lr=0\.1 has no effect"):
        package.PrivacyMod("train.lr=0.1")
    with pytest.warns(UserWarning, match=r"dp\.correlation=optimised has no effect"):
        package.PrivateClient.from_overrides(
            "dp.correlation=optimised", model=nn.Linear(3, 2), data=rows(4)
        )
    with pytest.warns(UserWarning, match="trims no one"):
        package.PrivateFedAvg.from_overrides(
            "clients.count=8 algorithm=trimmed_mean", model=nn.Linear(3, 2)
        )


def test_a_column_of_clients_is_refused_beside_a_dataset_that_it_cannot_divide():
    with pytest.raises(ValueError, match=r"data\.client=patient.*mapping"):
        run("data.client=patient", model=nn.Linear(3, 2), train_data=rows(40))


@pytest.mark.slow
def test_a_trimmed_mean_counts_on_only_those_that_answer():
    settings = "dp=none algorithm=trimmed_mean clients.count=10 clients.per_round=10"
    given = {"model": nn.Linear(3, 2), "train_data": rows(60)}
    found = (idle(run(settings, f"clients.dropout={p}", **given).record) for p in (0, 0.5))
    assert [bool(keys) for keys in found] == [False, True]
