"""What has been released. Add to these lists, and never take from them."""

import inspect
import re
import subprocess
import sys
from dataclasses import asdict
from importlib import import_module
from operator import attrgetter

import pytest

import fl_dp
import fl_dp.service
from fl_dp.base.config.compose import CONF_DIR, load_config
from fl_dp.base.config.schema import flattened

# Positional parameters in order, then after a star those that are given by keyword.
SIGNATURES = {
    "audit_run": "run * references confidence output",
    "run": "overrides * model train_data test_data loss on_round task algorithm noise sampler",
    "Sampler.cohort": "self draw",
    "Task.loss": "self model batch",
    "Task.collate": "self examples",
    "Task.scores": "self model batches",
    "Algorithm.extra_size": "self size",
    "Algorithm.train": "self client",
    "Algorithm.personal": "self weights state",
    "Algorithm.encode_release": "self update",
    "Algorithm.decode_release": "self encoded size",
    "Algorithm.combine": "self replies",
    "Algorithm.step": "self server",
    "Noise.draw": "self stream size",
    "Noise.privacy_loss": "self multiplier sensitivity",
    "Noise.correlate": "self fresh state",
    "Noise.total_loss": "self multiplier sensitivity participation",
    "PrivacyLoss": "mu_squared pure_epsilon",
    "PrivateClient.from_overrides": "overrides * model data client_id loss task",
    "PrivateFedAvg.from_overrides": "overrides * model client_sizes",
    "PrivacyMod": "overrides",
    "with_group_norm": "model",
    "PrivateStrategy": "overrides folder * arrayrecord_key configrecord_key",
    "PrivateStrategy.start": "self grid initial_arrays num_rounds timeout train_config "
    "evaluate_config evaluate_fn",
    "predict": "run data * model features decimal",
    "ClientLedger": "epsilon_per_value max_distinct_values epoch_id device_key * path",
    "ClientLedger.report": "self cell randomise",
    "ClientLedger.spent": "self",
    "ClientLedger.remaining": "self",
    "ClientLedger.rotate": "self new_epoch_id",
    "ClientLedger.memo_digest": "self",
    "ClientLedger.lifetime_spent": "self",
    "ClientLedger.close": "self",
    "RandomisedResponse": "categories epsilon",
    "service.resolve_dp_config": "runtime",
    "service.apply_dp_mechanism": "trained_state_dict dp_config reference_state_dict",
    "service.clip_state_dict": "state_dict clipping_norm clip_scope",
    "service.add_gaussian_noise": "weights sigma",
    "service.add_laplace_noise": "weights scale",
    "service.train_client_model": "genesis_model_ipfs_hash account_address effective_network "
    "initial_model_ipfs_hash model_base_dir gi runtime * allow_pickle model_factory train budget "
    "device",
}
ATTRIBUTES = "Algorithm.weights_by_size Noise.standard_normal Noise.std Noise.strategy_column"
# What an algorithm's `train` and `step` are given.
VIEWS = {
    "client": "round lr start steps gradient train clipped state server_state id named model",
    "server": "round weights update extra participation state optimize",
}
COMMANDS = {
    "epsilon": "--json",
    "tune": "--json --trials --direction",
    "report": "--output",
    "audit": "--json --canaries --confidence --adversary --run --references --output",
    "ledger": "",
    "policy": "",
    "schema": "--output",
    "predict": "--output --decimal --model --features",
    "describe": "--json --by",
    "statement": "--output",
    "export": "",
}
CHOICES = {
    "dp": "update_gaussian update_laplace post_training_gaussian post_training_laplace dp_sgd none",
    "data": "mnist_5k mnist fashion_mnist cifar10 file huggingface",
    "features": "none scattering custom",
    "partition": "iid dirichlet shards natural auto",
    "model": "mlp cnn linear glm custom huggingface",
    "task": "auto classification multilabel regression survival custom language_model "
    "seq2seq tagging",
    "algorithm": "fedavg scaffold trimmed_mean median custom",
    "noise": "auto custom skellam",
    "experiment": "central_eps3 central_eps1 banded_eps3 scattering_eps3 tramer_boneh "
    "tramer_boneh_scattering silos shakespeare_eps8 sst2_eps3",
}
KEYS = {
    "task.": "name",
    "algorithm.": "name",
    "noise.": "name",
    "": "name seed rounds eval_every report compare_sites engine device precision resume objective",
    "data.": "name root normalize validation path test_path label client ignore categorical "
    "decimal image_size lazy header columns missing schema groups text max_length split "
    "test_fraction subset stratify classes channels prepare person person_sites time",
    "evaluate.": "epsilon",
    "personal.": "layers epochs lr",
    "partition.": "name alpha shards_per_client",
    "features.": "name",
    "model.": "name batch_norm",
    "finetune.": "weights freeze",
    "finetune.lora.": "rank alpha targets freeze_a",
    "clients.": "count per_round sampling dropout",
    "train.": "epochs batch_size lr momentum optimizer proximal_mu max_examples schedule "
    "weight_decay steps round_schedule",
    "server.": "lr momentum optimizer schedule averaging recalibrate",
    "dp.": "mechanism trust clipping_norm clip_scope noise_multiplier laplace_scale delta "
    "target_epsilon target_adversary min_replies bands secure_rng calibrate client_epsilon "
    "correlation colluders bits",
    "projection.": "population per_round",
    "dp.adaptive.": "enabled quantile lr count_std",
    "budget.": "max_epsilon max_releases period_rounds",
    "flower.": "address cpus gpus",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_python_names_keep_their_parameters(name):
    positional, _, keywords = SIGNATURES[name].partition("*")
    signature = inspect.signature(attrgetter(name)(fl_dp))
    signature.bind(*positional.split(), **dict.fromkeys(keywords.split()))
    assert list(signature.parameters)[: len(positional.split())] == positional.split()


def test_classes_keep_their_attributes():
    attrgetter(*ATTRIBUTES.split())(fl_dp)


def test_an_algorithms_views_keep_their_members(run):
    seen = {}

    class Looking(fl_dp.Algorithm):
        def train(self, client):
            seen["client"] = dir(client)
            return super().train(client)

        def step(self, server):
            seen["server"] = dir(server)
            return super().step(server)

    run("rounds=1", train_data=[([0.0], 0), ([1.0], 1)] * 5, algorithm=Looking())
    for view, members in VIEWS.items():
        assert set(members.split()) <= set(seen[view])


def test_classes_keep_their_bases():
    from flwr.client import NumPyClient
    from flwr.server.strategy import FedAvg
    from flwr.serverapp.strategy import Strategy

    assert issubclass(fl_dp.PrivateClient, NumPyClient)
    assert issubclass(fl_dp.PrivateFedAvg, FedAvg)
    assert isinstance(fl_dp.PrivateFedAvg.privacy, property)
    assert issubclass(fl_dp.PrivateStrategy, Strategy)
    assert isinstance(fl_dp.PrivateStrategy.privacy, property)
    assert issubclass(fl_dp.BudgetExhausted, RuntimeError)


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit) as ended:
        import_module(f"fl_dp.cli.{command}").main(["--help"])
    assert ended.value.code == 0
    flags = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    assert {"--config-dir", *COMMANDS[command].split()} <= flags


@pytest.mark.slow
def test_help_lists_every_command():
    shown = subprocess.check_output([sys.executable, "-m", "fl_dp", "--help"], text=True)
    for command in [*COMMANDS, "study"]:
        assert f"fl-dp {command}" in shown


def test_groups_keep_their_choices():
    for group, choices in CHOICES.items():
        assert set(choices.split()) <= {path.stem for path in (CONF_DIR / group).glob("*.yaml")}


def test_config_keeps_its_keys():
    keys = set(flattened(asdict(load_config()))) - {"left_open"}
    assert keys == {prefix + key for prefix, names in KEYS.items() for key in names.split()}


def test_the_trimmed_mean_keeps_its_key():
    assert load_config("algorithm=trimmed_mean algorithm.trim=0.2").algorithm["trim"] == 0.2
