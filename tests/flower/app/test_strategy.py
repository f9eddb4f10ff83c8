import json

import numpy as np
import pytest
import torch
from flower.app.flower_app import (
    PLAIN,
    SEEDED,
    Nodes,
    adding,
    app_with,
    record,
    replying,
    write_policy,
)
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import SGDClassifier
from torch import nn

import fl_dp
from fl_dp.cli import report

THREE = f"{PLAIN} clients.count=3 clients.per_round=3"
CENTRAL = "dp.trust=central dp.noise_multiplier=0.8"


def zeros(size=50):
    return record(w=np.zeros(size, np.float32))


def model_and_data():
    generator = torch.Generator().manual_seed(0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
    clients = {
        str(client): torch.utils.data.TensorDataset(
            torch.randn(4 + client, 5, generator=generator), torch.arange(4 + client) % 2
        )
        for client in range(8)
    }
    return model, clients


def one_step(message, context):
    """What fl-dp's own client does with a batch that holds all of its examples."""
    model, clients = model_and_data()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    inputs, labels = clients[str(context.node_config["partition-id"])].tensors
    nn.functional.cross_entropy(model(inputs), labels).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    return replying(message, {k: v.numpy() for k, v in model.state_dict().items()}, len(labels))


@pytest.mark.slow_except(every=5)
@pytest.mark.filterwarnings("ignore:post_training")
@pytest.mark.parametrize(
    "settings",
    [
        "",
        "dp=none",
        "dp.clip_scope=per_layer dp.target_epsilon=50 server.optimizer=adam server.lr=0.01",
        "dp.target_epsilon=20 dp.target_adversary=public clients.dropout=0.2",
        "dp=update_laplace dp.laplace_scale=0.01 server.schedule=cosine",
        "dp=post_training_gaussian dp.clipping_norm=3 dp.noise_multiplier=0.01",
        "algorithm=median server.averaging=0.5",
        "budget.max_releases=2 finetune.freeze=[3.bias]",
        CENTRAL,
        "dp.trust=central dp.target_epsilon=8 dp.adaptive.enabled=true dp.clipping_norm=0.3",
        f"{CENTRAL} dp.bands=2 dp.clipping_norm=0.1",
        f"{CENTRAL} clients.sampling=cyclic budget.max_epsilon=9 dp.clipping_norm=0.1",
        f"{CENTRAL} clients.per_round=1 seed=3 dp.clipping_norm=0.1",
    ],
)
def test_the_mod_and_strategy_give_the_weights_and_epsilon_of_a_run(run, tmp_path, settings):
    overrides = f"{SEEDED} report=false rounds=6 clients.count=8 clients.per_round=4"
    overrides += f" dp.noise_multiplier=0.125 {settings}"
    model, clients = model_and_data()
    expected = run(overrides, model=model, train_data=clients, test_data=clients["0"])

    strategy = fl_dp.PrivateStrategy(overrides, tmp_path / "app")
    nodes = Nodes([app_with(overrides, one_step)] * 8)
    found = strategy.start(nodes, ArrayRecord(model.state_dict()), num_rounds=6).arrays

    torch.testing.assert_close(
        dict(found.to_torch_state_dict()), expected.state_dict, atol=1e-6, rtol=1e-6
    )
    assert not torch.equal(expected.state_dict["0.weight"], model[0].weight)
    assert strategy.privacy == expected.privacy
    written = json.loads((tmp_path / "app" / "result.json").read_text())
    for key in ("status", "rounds_completed", "privacy", "planned_privacy", "risk"):
        assert written[key] == expected.record[key]


@pytest.mark.slow
def test_a_scikit_learn_loop_learns_and_fl_dp_report_reads_its_run(tmp_path, capsys):
    inputs, labels = load_breast_cancer(return_X_y=True)
    inputs = (inputs - inputs.mean(axis=0)) / inputs.std(axis=0)

    def train(message, context):
        rows = slice(100 + context.node_config["partition-id"], None, 40)
        coef, intercept = message.content["model"].to_numpy_ndarrays()
        fitted = SGDClassifier("log_loss", max_iter=2, tol=None, random_state=0)
        fitted.fit(inputs[rows], labels[rows] * 1, coef, intercept)
        assert message.content["settings"]["note"] == "kept"
        content = RecordDict({"model": ArrayRecord([fitted.coef_, fitted.intercept_])})
        return Message(content, reply_to=message)

    def evaluate(number, arrays):
        coef, intercept = arrays.to_numpy_ndarrays()
        right = (inputs[:100] @ coef[0] + intercept > 0) == labels[:100]
        return MetricRecord({"accuracy": right.mean().item(), "=each": 1, "round": 9, "l": [1]})

    overrides = (
        "dp.trust=central dp.target_epsilon=8 rounds=4 clients.count=40 clients.per_round=30"
    )
    overrides += f" {SEEDED}"
    folder = tmp_path / "run"
    strategy = fl_dp.PrivateStrategy(
        overrides, str(folder), arrayrecord_key="model", configrecord_key="settings"
    )
    assert strategy.privacy["public"]["epsilon"] == 0
    result = strategy.start(
        Nodes([app_with(overrides, train)] * 40),
        ArrayRecord([np.zeros((1, 30)), np.zeros(1)]),
        train_config=ConfigRecord({"note": "kept"}),
        evaluate_fn=evaluate,
    )
    accuracy = result.evaluate_metrics_serverapp[4]["accuracy"]
    assert accuracy > 0.85
    assert 7.9 < strategy.privacy["public"]["epsilon"] <= 8
    assert result.train_metrics_clientapp[4]["epsilon_public"] == pytest.approx(8, rel=0.02)
    printed = capsys.readouterr().out
    assert "Against the server: no guarantee" in printed and "Against the public: ε = 8" in printed

    written = json.loads((folder / "result.json").read_text())
    assert written["scores"] == {"accuracy": accuracy, "=each": 1}
    assert np.array_equal(torch.load(folder / "model.pt")["0"], result.arrays["0"].numpy())
    assert report.main([str(folder)]) == 0
    assert "Which nodes replied" in (folder / "report.html").read_text()
    with pytest.raises(ValueError, match="Choose another folder"):
        fl_dp.PrivateStrategy(overrides, folder).start(Nodes([]), zeros())


def test_a_strategy_runs_once():
    strategy, nodes = fl_dp.PrivateStrategy(THREE), Nodes([app_with(THREE, adding(0))] * 3)
    strategy.start(nodes, zeros(), num_rounds=1)
    with pytest.raises(RuntimeError, match="has run already"):
        strategy.start(nodes, zeros(), num_rounds=1)


def test_the_servers_noise_is_secure_by_default():
    overrides = f"{THREE} dp.trust=central dp.noise_multiplier=3"
    one, other = (
        fl_dp.PrivateStrategy(overrides)
        .start(Nodes([app_with(overrides, adding(0))] * 3), zeros(20_000), num_rounds=1)
        .arrays["w"]
        .numpy()
        for _ in range(2)
    )
    assert one.std() == pytest.approx(1, rel=0.03)
    assert abs(np.corrcoef(one, other)[0, 1]) < 0.05


def test_under_a_target_more_rounds_than_planned_are_refused():
    strategy = fl_dp.PrivateStrategy(f"{THREE} dp.target_epsilon=3 rounds=5")
    with pytest.raises(ValueError, match="Add rounds=6"):
        strategy.start(Nodes([]), zeros(), num_rounds=6)


def test_a_node_without_the_mod_ends_the_run_before_anyone_trains():
    trained = []

    def handler(message, context):
        trained.append(message.content["arrays"])

    nodes = Nodes([app_with(THREE, handler)] * 2 + [app_with(None, handler)])
    with pytest.raises(RuntimeError, match=r"Node 898 did not answer .* PrivacyMod"):
        fl_dp.PrivateStrategy(THREE).start(nodes, zeros())
    assert not trained


@pytest.mark.parametrize(
    "own",
    [
        "dp.noise_multiplier=0.01",
        "dp.clipping_norm=2",
        "dp.clip_scope=per_layer",
        "dp.trust=central",
        "dp=none",
        SEEDED,
    ],
)
def test_a_mod_with_other_settings_is_refused_by_the_name_of_the_key(own):
    nodes = Nodes([app_with(f"{THREE} {own}", adding(1))] * 3)
    with pytest.raises(RuntimeError, match=f"PrivacyMod has {own.partition('=')[0]}="):
        fl_dp.PrivateStrategy(THREE).start(nodes, zeros())


@pytest.mark.parametrize(
    ("shared", "own", "servers"),
    [
        ("", "budget.max_epsilon=3", ""),
        ("budget.max_epsilon=3", "dp.delta=1e-09", ""),
        ("dp.adaptive.enabled=true", "dp.adaptive.count_std=50", "dp.adaptive.count_std=0.5"),
    ],
)
def test_a_limit_that_only_the_server_can_keep_must_be_the_servers_too(shared, own, servers):
    shared = f"{THREE} {CENTRAL} clients.sampling=cyclic {shared}"
    nodes = Nodes([app_with(f"{shared} {own}", adding(1))] * 3)
    with pytest.raises(RuntimeError, match=f"PrivacyMod has {own}"):
        fl_dp.PrivateStrategy(f"{shared} {servers}").start(nodes, zeros())


def test_the_server_may_be_stricter_than_its_nodes_ask():
    shared = f"{THREE} {CENTRAL} clients.sampling=cyclic dp.adaptive.enabled=true"
    strategy = fl_dp.PrivateStrategy(f"{shared} budget.max_epsilon=9 dp.adaptive.count_std=50")
    strategy.start(Nodes([app_with(shared, adding(1))] * 3), zeros(), num_rounds=9)
    assert 5 < strategy.privacy["public"]["epsilon"] <= 9


def test_two_nodes_with_one_partition_are_refused():
    nodes = Nodes([app_with(THREE, adding(1))] * 3)
    nodes.contexts[898].node_config["partition-id"] = "0"
    with pytest.raises(RuntimeError, match="2 nodes have partition-id='0'"):
        fl_dp.PrivateStrategy(THREE).start(nodes, zeros())


def test_without_a_count_or_partitions_it_takes_the_nodes_that_are_there(capsys):
    nodes = Nodes([app_with(PLAIN, adding(0.01))] * 5)
    for context in nodes.contexts.values():
        context.node_config.clear()
    fl_dp.PrivateStrategy(PLAIN).start(nodes, zeros(), num_rounds=5, timeout=0.01)
    assert sorted(reply.metadata.src_node_id for reply in nodes.replies[5:]) == sorted(nodes.ids)
    assert "the 5 nodes that were connected" in capsys.readouterr().err


def test_each_round_says_what_became_of_each_node_and_a_lost_release_is_charged(tmp_path):
    overrides = f"{THREE} report=true dp.noise_multiplier=2"
    nodes, earlier = Nodes([app_with(overrides, adding(0))] * 3), []

    def deliver(number, node, reply):
        if node != 900 or number == 1:
            earlier.append(reply)
            return reply
        if number == 2:
            reply.content = RecordDict({"arrays": record(w=np.full(50, 1e6, np.float32))})
        elif number == 3:
            reply.content = earlier[0].content
        elif number == 4:
            reply.content["loss"] = MetricRecord({"loss": 1.0})
        elif number == 5:
            reply.content["arrays"]["w"] = Array(np.full(50, np.nan, np.float32))
        elif number == 6:
            return Message(error=Error(8, "<b>crashed</b>"), metadata=reply.metadata)
        else:
            nodes.offline.add(node)
            return None
        return reply

    nodes.deliver = deliver
    strategy = fl_dp.PrivateStrategy(overrides, tmp_path)
    result = strategy.start(nodes, zeros(), num_rounds=8, timeout=0.01)
    assert np.abs(result.arrays["w"].numpy()).max() < 100
    rounds = json.loads((tmp_path / "result.json").read_text())["attendance"]
    assert [entry["replied"] for entry in rounds] == [3, *[2] * 7]
    expected = [
        ("nonsense", "did not pass through a PrivacyMod"),
        ("nonsense", "in this round"),
        ("nonsense", "must be the first of the mods"),
        ("nonsense", "not finite"),
        ("failed", "crashed"),
        ("timed_out", "did not reply in 0.01 seconds"),
        ("offline", "is offline"),
    ]
    for entry, (outcome, reason) in zip(rounds[1:], expected, strict=True):
        (absent,) = entry["reasons"]
        assert (absent["node"], absent["outcome"], entry[outcome]) == ("900", outcome, 1)
        assert reason in absent["reason"]
    assert strategy._session.aggregator.log.releases.tolist() == [7, 8, 8]
    assert "Node 900 failed: &lt;b&gt;crashed" in (tmp_path / "report.html").read_text()


def test_a_run_whose_every_reply_is_changed_by_an_outer_mod_fails(tmp_path):
    def outer(message, context, call_next):
        reply = call_next(message, context)
        reply.content["size"] = MetricRecord({"examples": 4711})
        return reply

    app = ClientApp(mods=[outer])
    app.train(mods=[fl_dp.PrivacyMod(THREE)])(adding(1))
    with pytest.raises(RuntimeError, match=r"nothing was learnt.* first of the mods"):
        fl_dp.PrivateStrategy(THREE, tmp_path).start(Nodes([app] * 3), zeros(), num_rounds=2)
    assert json.loads((tmp_path / "result.json").read_text())["status"] == "failed"


@pytest.mark.slow
def test_an_interrupted_round_is_charged_and_the_run_is_written(tmp_path):
    def deliver(number, node, reply):
        if number == 2:
            raise KeyboardInterrupt
        return reply

    overrides = f"{THREE} dp.noise_multiplier=2"
    nodes, strategy = (
        Nodes([app_with(overrides, adding(0))] * 3),
        fl_dp.PrivateStrategy(overrides, tmp_path),
    )
    nodes.deliver = deliver
    with pytest.raises(KeyboardInterrupt):
        strategy.start(nodes, zeros(), num_rounds=5)
    written = json.loads((tmp_path / "result.json").read_text())
    assert (written["status"], written["rounds_completed"]) == ("interrupted", 1)
    two_releases = fl_dp.PrivacyLoss(mu_squared=2).epsilon(1e-5)
    assert written["privacy"]["server"]["epsilon"] == pytest.approx(two_releases)
    assert report.main([str(tmp_path)]) == 0


def with_policies(overrides, folder, **changes):
    nodes = Nodes([app_with(overrides, adding(0))] * 3)
    for node, context in nodes.contexts.items():
        context.node_config["policy"] = write_policy(folder / str(node), **changes)
    return nodes


def test_a_second_run_stops_where_the_nodes_ledgers_say(tmp_path):
    overrides = f"{THREE} dp.noise_multiplier=2"
    for name, replied in (("first", [3, 3]), ("second", [3, 0])):
        strategy = fl_dp.PrivateStrategy(overrides, tmp_path / name)
        nodes = with_policies(overrides, tmp_path, max_epsilon=9)
        strategy.start(nodes, zeros(), num_rounds=2 if name == "first" else 9)
        written = json.loads((tmp_path / name / "result.json").read_text())
        assert [entry["replied"] for entry in written["attendance"]] == replied
    assert written["status"] == "budget_exhausted"
    assert "Its budget is spent" in written["attendance"][1]["reasons"][0]["reason"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [("", "clients.sampling=cyclic"), (f"clients.sampling=cyclic {SEEDED}", "dp.secure_rng=true")],
)
def test_nodes_with_policies_refuse_a_trusted_server_that_their_ledgers_cannot_count_on(
    tmp_path, settings, cause
):
    overrides = f"{THREE} {CENTRAL} {settings}"
    with pytest.raises(RuntimeError, match=cause):
        fl_dp.PrivateStrategy(overrides).start(
            with_policies(overrides, tmp_path, trust=["central"]), zeros()
        )


@pytest.mark.parametrize(("first", "step"), [(100, 0), (0, 100)])
def test_the_public_epsilon_is_the_servers_once_rounding_undoes_the_nodes_noise(first, step):
    overrides = f"{THREE} {SEEDED} dp.noise_multiplier=0.3 dp.clipping_norm=0.025"
    strategy, nodes = fl_dp.PrivateStrategy(overrides), Nodes([app_with(overrides, adding(0))] * 3)
    for number, value in enumerate((first, first + step), 1):
        model = record(w=np.full(50, value, np.float16))
        asked = strategy.configure_train(number, model, ConfigRecord(), nodes)
        strategy.aggregate_train(number, nodes.send_and_receive(asked))
        assert (strategy.privacy["public"] == strategy.privacy["server"]) == (value == 100)
    two_releases = fl_dp.PrivacyLoss(mu_squared=8 / 0.3**2).epsilon(1e-5)
    assert strategy.privacy["public"]["epsilon"] == pytest.approx(two_releases)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("dp.target_epsilon=8 dp.target_adversary=public rounds=1", "'w' is too coarse"),
        (f"dp.trust=central dp.noise_multiplier=1e6 {SEEDED}", "overflowed"),
    ],
)
def test_a_type_too_narrow_for_the_run_ends_it(settings, cause):
    overrides = f"{THREE} {settings}"
    model = record(w=np.full(50, 1e4, np.float16), wide=np.zeros(2))
    with pytest.raises(RuntimeError, match=cause):
        fl_dp.PrivateStrategy(overrides).start(
            Nodes([app_with(overrides, adding(0))] * 3), model, num_rounds=1
        )


def test_a_loop_of_ones_own_is_charged_for_an_open_round_and_for_messages_sent_again():
    overrides = f"{THREE} dp.noise_multiplier=2"
    strategy, nodes = fl_dp.PrivateStrategy(overrides), Nodes([app_with(overrides, adding(0))] * 3)
    one, two = (fl_dp.PrivacyLoss(mu_squared=releases).epsilon(1e-5) for releases in (1, 2))
    asked = strategy.configure_train(1, zeros(), ConfigRecord(), nodes)
    replies = nodes.send_and_receive(asked)
    assert strategy.privacy["server"]["epsilon"] == pytest.approx(one)
    strategy.aggregate_train(1, replies + nodes.send_and_receive(asked[:1]))
    assert strategy.privacy["server"]["epsilon"] == pytest.approx(two)
