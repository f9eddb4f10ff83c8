"""Each command, and each process that a run starts, imports only what it needs."""

import gc
import json
import subprocess
import sys

import pytest
from command_line import PATIENCE, TINY
from command_line import fl_dp as fl_dp

from fl_dp.base.config.compose import load_config
from fl_dp.base.imports import quick_imports
from fl_dp.cli import SUBCOMMANDS
from fl_dp.cli.epsilon import DEFAULT_SIZES
from fl_dp.experiments.preparation import released_sizes
from fl_dp.privacy.accounting import PrivacyLoss
from fl_dp.privacy.ledger.releases import Budget, Charge, ReleaseLedger
from fl_dp.training.algorithm_names import BUILT_IN_SUMS
from fl_dp.training.algorithms import requested_algorithm, sums

FOR_TRAINING = {"torch", "flwr", "pyarrow"}
FOR_PLDS = {"dp_accounting", "scipy.signal", "scipy.stats"}
FOR_AN_EPSILON = {"scipy.optimize", "scipy.special"}
OTHERS = {"matplotlib", "pandas", "ray", "sklearn", "torchvision", "torch._dynamo"}
LARGE = FOR_TRAINING | FOR_PLDS | FOR_AN_EPSILON | OTHERS

TYPING = """
from fl_dp.cli import main

for line in {lines!r}:
    sys.argv[1:] = line.split()
    try:
        code = main()
    except SystemExit as stop:
        code = stop.code
    assert code == 0, line
"""


def imported_by(code, folder, among=LARGE):
    script = f"import json, sys\n{code}\nprint(json.dumps(list(sys.modules)))"
    ended = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, timeout=PATIENCE
    )
    assert ended.returncode == 0, ended.stderr.decode()
    return among & set(json.loads(ended.stdout.splitlines()[-1]))


def typing(*lines):
    return TYPING.format(lines=lines)


@pytest.mark.slow
def test_help_imports_nothing_large(tmp_path):
    assert not imported_by(typing("--help", "-h"), tmp_path, LARGE | {"hydra", "numpy"})
    assert not imported_by(typing(*(f"{name} --help" for name in SUBCOMMANDS)), tmp_path)


@pytest.mark.slow
def test_epsilon_needs_no_torch_once_the_clients_are_counted(tmp_path):
    exact = [
        "dp.target_epsilon=3",
        "dp=update_laplace dp.laplace_scale=1",
        "dp=none",
        "dp.trust=distributed clients.dropout=0.1 --json",
        "algorithm=trimmed_mean algorithm.trim=0.2 dp.noise_multiplier=2",
    ]
    sampled = [
        "dp.trust=central dp.target_epsilon=3",
        "dp.trust=central projection.population=5000 projection.per_round=500",
        "dp.trust=central clients.sampling=cyclic dp.bands=2 dp.correlation=optimised",
    ]
    lines = [f"epsilon clients.count=1000 {line}" for line in exact + sampled]
    assert imported_by(typing(*lines), tmp_path) == FOR_AN_EPSILON | FOR_PLDS


@pytest.mark.slow
def test_reading_a_run_or_a_ledger_needs_no_torch(fl_dp, tmp_path):
    assert fl_dp(f"{TINY} dp.secure_rng=true hydra.run.dir=run").code == 0
    with ReleaseLedger.open(tmp_path / "ledger", Budget(None, 2, 1e-5)) as ledger:
        ledger.charge(
            Charge(request="1", epoch="0", loss=PrivacyLoss(1.0), unit="client"), replayable=False
        )
    assert not imported_by(typing("statement run"), tmp_path)
    assert imported_by(typing("report run", "ledger ledger"), tmp_path) == {
        "matplotlib",
        *FOR_AN_EPSILON,
    }


@pytest.mark.slow
def test_a_run_imports_only_what_it_trains_with(tmp_path):
    assert imported_by(typing("rounds=0 report=false"), tmp_path) == (FOR_TRAINING | FOR_AN_EPSILON)


@pytest.mark.slow
def test_nodes_and_workers_begin_without_accounts_or_tables(tmp_path):
    code = "import fl_dp.flower.apps, fl_dp.federation.engines.fast"
    assert imported_by(code, tmp_path) <= FOR_TRAINING


def test_the_quick_help_is_hydras(fl_dp):
    quick, hydras = fl_dp("--help"), fl_dp("--help seed=0")
    assert quick == hydras and quick.code == 0
    assert "dp: dp_sgd, none" in quick.out and "model:\n  name: mlp" in quick.out


def test_epsilon_knows_the_default_models_sizes():
    assert released_sizes(load_config()) == DEFAULT_SIZES


def test_epsilon_knows_which_algorithms_sum():
    for name, is_summed in BUILT_IN_SUMS.items():
        assert sums(requested_algorithm(load_config(f"algorithm={name}"))) is is_summed


def test_the_collector_is_left_as_it_was_found():
    frozen = gc.get_freeze_count()
    with pytest.raises(ImportError), quick_imports(for_good=True):
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled() and gc.get_freeze_count() <= frozen
