"""A node under SecAgg+, with a server that bends the protocol to get at one share."""

import copy
import json

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common import FitIns, ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common.recorddict_compat import fitins_to_recorddict

from fl_dp.base.errors import InputError, RunError
from fl_dp.federation import secure_sum as masking
from fl_dp.federation.protocol import Request
from fl_dp.federation.secure_sum import FAILED
from fl_dp.flower.nodes.policy import read_policy
from fl_dp.flower.nodes.terms import accepted_recipe

DISTRIBUTED = "dp.trust=distributed dp.noise_multiplier=1"
SETUP, KEYS, COLLECT, UNMASK = Stage.all()
SOURCES, CIPHERTEXTS = Key.SOURCE_LIST, Key.CIPHERTEXT_LIST
ALIVE, DEAD = Key.ACTIVE_NODE_ID_LIST, Key.DEAD_NODE_ID_LIST


def stage_of(message):
    return message.content[RECORD_KEY_CONFIGS][Key.STAGE]


def refusal_after(net, stage, change, overrides=""):
    """The first node's error, in a run whose message of `stage` to it is altered by `change`."""
    node = net.nodes[0]

    def behave(message):
        if stage_of(message) == stage:
            message = copy.deepcopy(message)
            change(message.content[RECORD_KEY_CONFIGS], message)
        return node.answer(message)

    node.behave = behave
    net.run(f"{DISTRIBUTED} dp.min_replies=2 {overrides}")
    return node.sent[-1].error


def setting(values):
    return lambda asked, _: asked.update(values)


def with_weights(value):
    arrays = [np.full((2, 20), value, np.float32), np.zeros(2, np.float32)]
    return lambda _, message: message.content.update({"fitins.parameters": ArrayRecord(arrays)})


def one_neighbour_twice(asked, _):
    asked.update({key: [asked[key][0]] * 2 for key in (SOURCES, CIPHERTEXTS)})


def alone(asked, _):
    del asked["101"], asked["102"]


def swapped_ciphertexts(asked, _):
    asked[CIPHERTEXTS] = asked[CIPHERTEXTS][::-1]


def test_node_never_sends_a_share_unmasked(network):
    """Flower routes `train.default` to the train handler, and its mod masks only `train`."""
    node = network(input_shape=[200], max_epsilon=1.0, min_noise=4.0, trust=["distributed"]).nodes[
        0
    ]
    np.savez(node.folder / "data.npz", x=np.random.default_rng(0).normal(size=(1, 200)), y=[1])
    many = 1_000_000
    setup = {Key.STAGE: SETUP, Key.SAMPLE_NUMBER: many, Key.SHARE_NUMBER: many, Key.THRESHOLD: many}
    setup |= {Key.CLIPPING_RANGE: 2.0, Key.TARGET_RANGE: 2**20, Key.MOD_RANGE: 2**32}
    setup |= {Key.MAX_WEIGHT: 1.0}
    node.answer(Message(RecordDict({RECORD_KEY_CONFIGS: ConfigRecord(setup)}), node.id, "train"))
    terms = {
        "format": 1,
        "model": {"name": "linear"},
        "clients": {"count": many, "per_round": many},
    }
    terms["dp"] = {"trust": "distributed", "noise_multiplier": 4.0, "min_replies": many}
    start = ndarrays_to_parameters([np.zeros((2, 200), np.float32), np.zeros(2, np.float32)])
    plan = accepted_recipe(json.dumps(terms), read_policy(node.folder / "policy.toml")).plan.digest
    asked = FitIns(start, {"round": 1, "plan": plan, "terms": json.dumps(terms)})
    content = fitins_to_recorddict(asked, True)
    content[RECORD_KEY_CONFIGS] = ConfigRecord({})
    reply = node.answer(Message(content, node.id, "train.default"))
    assert reply.has_error() or not any(len(r) for r in reply.content.array_records.values())
    assert node.spent()[0] == 0


@pytest.mark.slow_except(every=5)
@pytest.mark.parametrize(
    ("stage", "change", "reason"),
    [
        (SETUP, setting({Key.THRESHOLD: 1}), "threshold=1"),
        (SETUP, setting({Key.THRESHOLD: 4}), "threshold=4"),
        (SETUP, setting({Key.SHARE_NUMBER: 2}), "share_num=2"),
        (SETUP, setting({Key.SHARE_NUMBER: 2, Key.SAMPLE_NUMBER: 2}), "than the 2 announced"),
        (SETUP, setting({Key.MOD_RANGE: 2}), "mod_range=2"),
        (SETUP, setting({Key.TARGET_RANGE: 0}), "target_range=0"),
        (SETUP, setting({Key.TARGET_RANGE: 2**31}), "target_range="),
        (SETUP, setting({Key.MAX_WEIGHT: 1e9}), "max_weight="),
        (SETUP, setting({Key.TARGET_RANGE: 16}), "would quantise in steps"),
        (SETUP, setting({Key.CLIPPING_RANGE: 1e12}), "would quantise in steps"),
        (SETUP, setting({Key.CLIPPING_RANGE: float("inf")}), "would quantise in steps"),
        (SETUP, setting({Key.CLIPPING_RANGE: 1.0}), "cut the noise off"),
        (SETUP, setting({Key.CLIPPING_RANGE: float("nan")}), "cut the noise off"),
        (SETUP, setting({Key.STAGE: COLLECT}), "expect setup stage"),
        (KEYS, setting({Key.STAGE: UNMASK}), "expect share_keys stage"),
        (KEYS, alone, "has 1 among the holders"),
        (KEYS, lambda asked, _: asked.update({"0101": asked["101"]}), "twice"),
        (COLLECT, lambda asked, _: asked.clear(), "'stage' is missing"),
        (COLLECT, setting({SOURCES: [], CIPHERTEXTS: []}), "has 1 among the nodes to mask with"),
        (COLLECT, one_neighbour_twice, "twice"),
        (COLLECT, setting({SOURCES: [100, 101]}), "twice"),
        (COLLECT, setting({SOURCES: [7, 101]}), "without keys"),
        (COLLECT, swapped_ciphertexts, "InvalidToken"),
        (COLLECT, with_weights(1e7), "precision=float64"),
        (COLLECT, with_weights(1e5), "too large beside dp.clipping_norm"),
    ],
)
def test_a_weak_mask_or_lost_noise_is_refused_for_free(network, stage, change, reason):
    net = network(3, trust=["distributed"])
    assert reason in refusal_after(net, stage, change).reason
    assert [node.spent()[0] for node in net.nodes] == [0, 1, 1]


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    ("lists", "reason"),
    [
        ({DEAD: [101]}, "both key shares"),
        ({ALIVE: [101, 102], DEAD: [100]}, "leaves this node out"),
        ({ALIVE: [100, 100], DEAD: [101, 102]}, "twice"),
        ({ALIVE: [100], DEAD: [101, 102]}, "has 1 among the survivors"),
    ],
)
def test_key_shares_that_would_open_one_share_are_withheld(network, lists, reason):
    net = network(3, trust=["distributed"])
    assert reason in refusal_after(net, UNMASK, setting(lists)).reason
    node = net.nodes[0]
    assert "expect setup stage" in node.answer(node.asked[-1]).error.reason


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("stage", [KEYS, COLLECT, UNMASK])
def test_no_stage_is_answered_twice(network, stage):
    net = network(3, trust=["distributed"])
    node, repeats = net.nodes[0], []

    def behave(message):
        reply = node.answer(message)
        if stage_of(message) == stage:
            repeats.append(node.answer(message))
        return reply

    node.behave = behave
    net.run(f"{DISTRIBUTED} dp.min_replies=2")
    assert f"but receive {stage} stage" in repeats[0].error.reason
    assert node.spent()[0] == (stage != KEYS)


def test_a_node_that_restarts_within_a_round_is_asked_in_the_next(network, capsys):
    net = network(3, trust=["distributed"])
    node = net.nodes[0]

    def behave(message):
        if len(node.asked) == 2:
            node.context.state.clear()
        return node.answer(message)

    node.behave = behave
    net.run(f"{DISTRIBUTED} dp.min_replies=2 rounds=2")
    assert net.replies() == [2, 3] and "Node 100 left the round" in capsys.readouterr().err


def no_masks(monkeypatch):
    def zeros(seed, modulus, shapes):
        return [np.zeros(shape, np.int64) for shape in shapes]

    monkeypatch.setitem(masking.secaggplus_mod.__globals__, "pseudo_rand_gen", zeros)


def arrays_kept(monkeypatch):
    monkeypatch.setattr(ArrayRecord, "clear", lambda record: None)


def a_metric_added(monkeypatch):
    def records(*_):
        share = masking.as_share(np.zeros(42))
        share["fitres.metrics"]["loss"] = 0.5
        return share

    monkeypatch.setattr("fl_dp.flower.nodes.node.share_records", records)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("fault", [no_masks, arrays_kept, a_metric_added])
def test_a_reply_that_masking_has_missed_is_not_sent(network, monkeypatch, caplog, fault):
    net = network(2, trust=["distributed"])
    fault(monkeypatch)
    with pytest.raises(RunError, match="nothing was learnt"):
        net.run(DISTRIBUTED)
    assert [node.sent[-1].error.code for node in net.nodes] == [FAILED, FAILED]
    assert "left something unmasked" in caplog.text


def test_a_share_of_a_vast_sum_is_refused_when_its_noise_would_vanish(network):
    policy = read_policy(network(trust=["distributed"]).nodes[0].folder / "policy.toml")
    many = 1_000_000
    terms = {
        "format": 1,
        "model": {"name": "linear"},
        "clients": {"count": many, "per_round": many},
    }
    terms["dp"] = {"trust": "distributed", "noise_multiplier": 1.0, "min_replies": many}
    recipe = accepted_recipe(json.dumps(terms), policy)
    finest = masking.Masking(many, recipe.plan.share_range, 2**32 // (many + 1))
    with pytest.raises(InputError, match=r"round away a share's noise of 0\.001"):
        finest.check_carries(recipe.spec(Request(1), recipe.network.initial))


@pytest.mark.slow
def test_a_policy_caps_the_nodes_that_share_the_noise(network):
    net = network(3, trust=["local", "distributed"], max_min_replies=2)
    with pytest.raises(RunError, match=r"among 3 nodes.*max_min_replies=2\. Lower dp\.min_replies"):
        net.run(DISTRIBUTED)
    assert [node.spent()[0] for node in net.nodes] == [0, 0, 0]
    for overrides in (f"{DISTRIBUTED} dp.min_replies=2", "dp.min_replies=3"):
        net.run(overrides)
        assert net.replies() == [3]


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    ("weight", "noise", "remedy"),
    [(100, 1e-5, "precision=float64"), (1e5, 1, "precision=float64"), (0, 1e-9, "Raise dp.noise")],
)
def test_the_server_refuses_such_settings_before_it_asks_a_node(network, weight, noise, remedy):
    net = network(2, trust=["distributed"], min_noise=1e-9, max_epsilon=1e12)
    torch.save({"1.weight": torch.full((2, 20), float(weight)), "1.bias": torch.zeros(2)}, "w.pt")
    overrides = f"{DISTRIBUTED} finetune.weights=w.pt dp.noise_multiplier={noise}"
    with pytest.raises(InputError, match=remedy):
        net.run(overrides)
    assert not net.nodes[0].asked
    net.run(f"{overrides} {'precision=float64' if weight else 'dp.noise_multiplier=1e-3'}")
    assert net.replies() == [2]
