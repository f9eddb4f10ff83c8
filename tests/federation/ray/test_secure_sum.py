"""Flower's real SecAgg+, server and clients, on a grid in memory."""

import json

import numpy as np
import pytest
import torch
from federation.ray.comparison import SMALL, assert_same_run
from federation.ray.memory_grid import MemoryGrid, lost
from flwr.common import bytes_to_ndarray
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage

from fl_dp.base.config.compose import load_config
from fl_dp.base.errors import InputError, RunError
from fl_dp.federation.engines.ray.engine import check_grid_run
from fl_dp.federation.protocol import Reply, Request
from fl_dp.federation.recipe import Recipe
from fl_dp.federation.round import Round
from fl_dp.federation.secure_sum import ABSENT, share_records
from fl_dp.privacy.planning import make_plan
from fl_dp.training.network import Network

DISTRIBUTED = f"{SMALL} rounds=1 dp.trust=distributed dp.noise_multiplier=1"


def losing(stage, nodes):
    return lambda at, node, _, message: at == stage and node in nodes and lost(message, ABSENT)


def epsilon(result):
    return result.privacy["server"]["epsilon"]


def test_dropouts_match_the_simulated_sum_and_only_masked_shares_arrive(run, tmp_path, monkeypatch):
    overrides = f"{DISTRIBUTED} rounds=3 clients.dropout=0.25 dp.min_replies=2"
    expected = run(overrides)
    assert {row["replies"] for row in expected.metrics} & {2, 3}
    sums, receive = [], Round.receive

    def noting(current, result):
        sums.append((len(result.clients), bool(result.total.any())))
        receive(current, result)

    monkeypatch.setattr(Round, "receive", noting)
    grid = MemoryGrid(4)
    result = grid.run(overrides, tmp_path / "masked")

    assert_same_run(result, expected, tolerance=1e-6)
    assert len(sums) == 3
    assert all(clients >= 2 for clients, holds_values in sums if holds_values)
    assert "simulated" in str(expected.caveats) and "simulated" not in str(result.caveats)
    shares = [r.content for r in grid.replies(Stage.COLLECT_MASKED_VECTORS) if r.has_content()]
    assert len(shares) == sum(row["replies"] for row in result.metrics)
    for share in shares:
        assert not any(share.array_records.values())
        masked = bytes_to_ndarray(share[RECORD_KEY_CONFIGS][Key.MASKED_PARAMETERS][1]) / 2**32
        # Uniform over the modulus. Unmasked, every value would lie in its first quarter.
        assert np.histogram(masked, 4, (0, 1))[0] / len(masked) == pytest.approx(0.25, abs=0.04)


def test_values_beyond_flowers_default_range_are_not_clipped(run, tmp_path):
    overrides = f"{DISTRIBUTED} dp.clipping_norm=50 server.lr=1 precision=float64"
    expected = run(overrides)
    assert max(tensor.abs().max() for tensor in expected.state_dict.values()) > 32
    assert_same_run(MemoryGrid(4).run(overrides, tmp_path / "masked"), expected)


def test_weights_too_coarse_for_the_noise_fail_the_run_before_any_message(tmp_path):
    # Float32 weights near 1e4 move in steps of 1e-3, which overshoot this bound.
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
    torch.nn.init.constant_(model[1].bias, 1e4)
    torch.nn.init.zeros_(model[1].weight)
    model[1].weight.requires_grad_(False)
    overrides = (
        f"{DISTRIBUTED} dp.noise_multiplier=1e-6 dp.clipping_norm=9e-4 train.lr=100 "
        "partition=shards partition.shards_per_client=1"
    )
    grid = MemoryGrid(4)
    with pytest.raises(RunError, match="precision=float64"):
        grid.run(overrides, tmp_path / "masked", model=model)
    assert not grid.traffic


def test_a_share_beyond_the_range_is_not_clipped_silently():
    config = load_config(DISTRIBUTED)
    network = Network(torch.nn.Linear(2, 2), config)
    plan = make_plan(config, network.layout.sizes, [4] * 8)
    beyond = Reply([array + 1.01 * plan.share_range for array in network.initial], 1, {})
    with pytest.raises(RunError, match="outside the range"):
        share_records(Recipe(config, plan, network).spec(Request(1), network.initial), beyond)


def retyped(message):
    message.metadata.message_type = "train.default"


def setting(key, value):
    return lambda message: message.content[RECORD_KEY_CONFIGS].update({key: value})


@pytest.mark.parametrize(
    ("stage", "change", "reason"),
    [
        (Stage.COLLECT_MASKED_VECTORS, retyped, "'train.default' is refused"),
        (Stage.COLLECT_MASKED_VECTORS, setting(Key.SOURCE_LIST, [100] * 3), "twice"),
        (Stage.SETUP, setting(Key.MOD_RANGE, 2), "mod_range=2"),
        (Stage.SETUP, setting(Key.THRESHOLD, 2), "unmask a sum of 2"),
        (Stage.SETUP, setting(Key.TARGET_RANGE, 4), "round away"),
    ],
)
def test_a_simulated_node_refuses_as_a_real_one_does(stage, change, reason, tmp_path):
    grid = MemoryGrid(4, tamper=lambda at, message: at == stage and change(message))
    with pytest.raises(RunError, match=reason):
        grid.run(DISTRIBUTED, tmp_path / "masked")
    assert all(reply.has_error() for reply in grid.replies(Stage.COLLECT_MASKED_VECTORS))


def test_a_run_without_noise_has_none_to_round_away(run, tmp_path):
    overrides = f"{DISTRIBUTED} dp.noise_multiplier=0"
    assert_same_run(MemoryGrid(4).run(overrides, tmp_path / "masked"), run(overrides))


def test_too_few_survivors_abort_before_any_unmasking(run, tmp_path):
    grid = MemoryGrid(4, losing(Stage.COLLECT_MASKED_VECTORS, {100, 101}))
    result = grid.run(f"{DISTRIBUTED} dp.min_replies=3", tmp_path / "masked")
    assert len(grid.replies(Stage.COLLECT_MASKED_VECTORS)) == 4
    assert not grid.replies(Stage.UNMASK)
    assert (result.metrics[0]["replies"], epsilon(result)) == (2, 0)
    torch.testing.assert_close(result.state_dict, run(f"{SMALL} rounds=0").state_dict)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [Stage.SETUP, Stage.SHARE_KEYS])
def test_a_dropout_before_masking_is_survived(stage, tmp_path):
    overrides = f"{DISTRIBUTED} dp.min_replies=3"
    early, late = (
        MemoryGrid(4, losing(at, {101})).run(overrides, tmp_path / at)
        for at in (stage, Stage.COLLECT_MASKED_VECTORS)
    )
    assert early.metrics[0]["replies"] == 3 and epsilon(early) > 0
    assert_same_run(early, late, tolerance=1e-6)


@pytest.mark.slow
def test_a_dropout_while_unmasking_stays_in_the_sum(run, tmp_path):
    overrides = f"{DISTRIBUTED} dp.min_replies=3"
    result = MemoryGrid(4, losing(Stage.UNMASK, {100})).run(overrides, tmp_path / "masked")
    assert_same_run(result, run(overrides), tolerance=1e-6)


def malformed(stage, key):
    def fault(at, node, reply, _):
        if (at, node) == (stage, 100):
            record = reply.content[RECORD_KEY_CONFIGS]
            record[key] = record[key][:-1]

    return fault


@pytest.mark.parametrize(
    "fault",
    [
        losing(Stage.UNMASK, {100, 101}),
        pytest.param(malformed(Stage.UNMASK, Key.SHARE_LIST), marks=pytest.mark.slow),
        pytest.param(
            malformed(Stage.COLLECT_MASKED_VECTORS, Key.MASKED_PARAMETERS), marks=pytest.mark.slow
        ),
    ],
)
def test_a_failed_unmasking_is_charged_as_if_the_sum_was_seen(fault, run, tmp_path):
    overrides = f"{DISTRIBUTED} dp.min_replies=3"
    result = MemoryGrid(4, fault).run(overrides, tmp_path / "masked")
    assert result.status == "finished" and epsilon(result) == epsilon(run(overrides)) > 0
    torch.testing.assert_close(result.state_dict, run(f"{SMALL} rounds=0").state_dict)


@pytest.mark.slow
def test_clients_decline_by_budget_as_they_do_in_process(run, tmp_path):
    overrides = (
        f"{DISTRIBUTED} rounds=30 clients.count=5 clients.per_round=3 dp.min_replies=2 "
        "clients.dropout=0.3 budget.max_epsilon=7"
    )
    result = MemoryGrid(3).run(overrides, tmp_path / "masked")
    assert result.status == "budget_exhausted" and 0 < epsilon(result) <= 7
    assert_same_run(result, run(overrides), tolerance=1e-6)


def test_a_clients_exception_fails_the_run_and_the_round_is_charged(tmp_path):
    def loss(outputs, labels):
        if outputs.requires_grad and len(labels) > 4:
            raise ArithmeticError("a broken loss")
        return torch.nn.functional.cross_entropy(outputs, labels)

    with pytest.raises(RunError, match=r"Client \d failed in round 1: ArithmeticError: a broken"):
        MemoryGrid(4).run(DISTRIBUTED, tmp_path / "masked", loss=loss)
    record = json.loads((tmp_path / "masked" / "result.json").read_text())
    assert record["status"] == "failed" and record["privacy"]["server"]["epsilon"] > 0


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("clients.per_round=1", "clients.per_round"),
        ("dp.min_replies=1", "dp.min_replies"),
        ("clients.dropout=0.6", "dp.min_replies"),
        ("dp.noise_multiplier=1e-9", "Raise dp.noise_multiplier"),
    ],
)
def test_what_secagg_cannot_do_is_refused_before_anything_starts(overrides, key, run, tmp_path):
    with pytest.raises(InputError, match=key):
        run(f"{DISTRIBUTED} engine=flower {overrides}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "warns"),
    [
        ("dp.trust=distributed", True),
        ("dp.trust=distributed clients.per_round=10", False),
        ("dp.trust=local", False),
    ],
)
def test_a_large_cohort_gets_a_warning_with_the_remedy(overrides, warns, capsys):
    check_grid_run(make_plan(load_config(overrides), [10], [4] * 1000))
    warning = capsys.readouterr().err
    assert ("clients.per_round=250" in warning and "engine=inprocess" in warning) == warns
    assert bool(warning) == warns
