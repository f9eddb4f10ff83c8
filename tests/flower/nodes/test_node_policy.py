import shutil
from pathlib import Path

import numpy as np
import pytest

from fl_dp.base.errors import InputError, RunError
from fl_dp.cli import policy as command
from fl_dp.flower.nodes.policy import Policy, read_policy
from fl_dp.privacy.ledger.store import State, Store, key_file

FIXTURE = Path(__file__).parents[2] / "fixtures" / "policy_v1.toml"


@pytest.fixture
def node(network):
    return network().nodes[0]


def test_format_1_is_read_with_paths_from_its_own_folder(node):
    path = Path(shutil.copy(FIXTURE, node.folder))
    expected = Policy(
        data=str(node.folder / "data.npz"),
        input_shape=[20],
        classes=2,
        ledger=str(node.folder / "node.ledger"),
        max_epsilon=30.0,
        delta=1e-5,
        min_noise=0.5,
        max_releases=10,
        epoch_hours=24,
        trust=["local", "distributed"],
        mechanisms=["update_gaussian", "update_laplace"],
        models=["linear"],
    )
    assert read_policy(path) == expected
    path.write_text(FIXTURE.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_policy(path) == expected


def test_epochs_follow_the_clock(node):
    policy = read_policy(Path(shutil.copy(FIXTURE, node.folder)))
    assert policy.epoch(86_400) == policy.epoch(2 * 86_400 - 1) == "1970-01-02T00:00Z/PT24H"
    assert policy.epoch(2 * 86_400) == "1970-01-03T00:00Z/PT24H"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": None}, "format is missing"),
        ({"format": 2}, "format=2 is unknown"),
        ({"format": True}, "format=True is unknown"),
        ({"max_epsilon": None}, "max_epsilon is missing"),
        ({"max_epsilon": "8"}, "max_epsilon='8' is not valid"),
        ({"min_noise": 0}, "min_noise=0 is not valid"),
        ({"delta": 1}, "delta=1 is not valid"),
        ({"max_release": 3}, "'max_release' is not a policy key"),
        ({"trust": ["everyone"]}, "trust.0='everyone' is not valid"),
        ({"models": ["custom"]}, "models.0='custom' is not valid"),
        ({"mechanisms": ["none"]}, "no budget can pay"),
        ({"mechanisms": ["dp_sgd", "update_gaussian"]}, "Allow one kind"),
        ({"epoch_hours": 24}, "max_releases"),
        ({"max_min_replies": 1}, "max_min_replies=1 is not valid"),
        ({"data": "typo.npz"}, "there is no file"),
    ],
)
def test_a_bad_policy_is_refused_by_file_and_key(node, change, message):
    node.set_policy(**change)
    with pytest.raises(InputError, match=rf"policy\.toml.*{message}"):
        read_policy(node.folder / "policy.toml")


@pytest.mark.parametrize(
    ("old", "new"), [(b"= 30", b"= inf"), (b"= 0.5", b"= nan"), (b"= 30", b": 30"), (b"d", b"\xff")]
)
def test_infinite_limits_and_other_syntax_are_refused(node, old, new):
    path = node.folder / "policy.toml"
    path.write_bytes(FIXTURE.read_bytes().replace(old, new))
    with pytest.raises(InputError, match=r"policy\.toml"):
        read_policy(path)


def test_the_command_shows_the_policy_and_makes_no_ledger(node, capsys):
    assert command.main([str(node.folder / "policy.toml")]) == 0
    shown = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert (shown["trust"], shown["examples"]) == ("local", "40")
    assert not (node.folder / "node.ledger").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros((3, 20)), "y": [0, 1, 2]}, "row 2"),
        ({"x": np.full((3, 20), 1e300), "y": [0, 1, 1]}, "row 0"),
        ({"x": np.zeros((3, 21)), "y": [0, 1, 1]}, r"input_shape=\[20\]"),
        ({"x": np.zeros((3, 20), np.uint8), "y": [0, 1, 1]}, "Save floats"),
        ({"x": np.zeros((3, 20)), "y": ["a", "b", "a"]}, "class number"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "Cannot read"),
        ({"inputs": np.zeros((3, 20))}, "arrays x and y"),
    ],
)
def test_the_command_names_what_is_wrong_with_the_data(node, arrays, message):
    np.savez(node.folder / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        command.main([str(node.folder / "policy.toml")])


def test_a_policy_without_data_sets_limits_and_serves_no_run(network, capsys, caplog):
    net = network(data=None, input_shape=None, classes=None)
    path = net.nodes[0].folder / "policy.toml"
    assert read_policy(path).max_epsilon == 1e9
    assert command.main([str(path)]) == 0 and "PrivacyMod" in capsys.readouterr().out
    with pytest.raises(RunError, match="The cause is in the node's log"):
        net.run()
    assert "The policy has no data" in caplog.text


def files_of(node):
    return {path.name: path.read_bytes() for path in node.folder.iterdir()}


def test_the_command_shows_what_is_spent_and_changes_nothing(network, capsys):
    net = network()
    net.run("rounds=2 dp.noise_multiplier=2")
    node = net.nodes[0]
    before = files_of(node)
    capsys.readouterr()
    assert command.main([str(node.folder / "policy.toml")]) == 0
    shown = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert f"{node.spent()[1]:.6g} at δ=1e-05" in shown["spent"]
    assert shown["releases"].startswith("2 in all") and files_of(node) == before


def cut(size):
    return lambda node, path: path.write_bytes(path.read_bytes()[:size])


def with_edited_totals(node, path):
    path.write_bytes(path.read_bytes().replace(b'"charges": 1', b'"charges": 0'))


def of_values(node, path):
    path.unlink()
    key_file(path).unlink()
    Store.on_disk(path, None, State("values", None, {})).close()


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut(0), "is refused"),
        (cut(4096), "is refused"),
        (cut(-1), "is refused"),
        (with_edited_totals, "totals were edited"),
        (lambda node, path: path.unlink(), "is missing, but its key"),
        (lambda node, path: key_file(path).unlink(), "key .* is missing"),
        (lambda node, path: key_file(path).write_bytes(b""), "the key is wrong"),
        (lambda node, path: node.set_policy(mechanisms=["dp_sgd"]), "counts ε for one client"),
        (of_values, "counts values, not releases"),
    ],
)
def test_the_command_names_what_is_wrong_with_the_ledger(network, damage, message):
    net = network()
    net.run()
    node = net.nodes[0]
    damage(node, node.folder / "node.ledger")
    before = files_of(node)
    with pytest.raises(InputError, match=message):
        command.main([str(node.folder / "policy.toml")])
    assert files_of(node) == before
