"""Nodes that train a pretrained model of their own policy's on their own text."""

import json
import shutil
from typing import get_args

import pandas as pd
import pytest
import torch
from training.language import tiny

import fl_dp
from fl_dp.base.errors import InputError, RunError
from fl_dp.cli import export
from fl_dp.cli import policy as command
from fl_dp.federation.protocol import Request
from fl_dp.flower.nodes.examples import node_form, private_examples
from fl_dp.flower.nodes.policy import read_policy
from fl_dp.flower.nodes.questions import check_question
from fl_dp.flower.nodes.terms import accepted_recipe, lasting_terms
from fl_dp.privacy.contributions import clip_and_sum
from fl_dp.privacy.query import Purpose
from fl_dp.training.dp_sgd import example_gradients

pytestmark = pytest.mark.slow

TAGS = ["O", "B-MOOD", "I-MOOD", "B-ROYAL"]
# The model, the policy's keys, and the run's.
TASKS = {
    "classification": (
        ("bert", ""),
        {"text": ["who", "line"], "label": "mood", "classes": ["bad", "good"]},
        "data.text=[who,line] data.label=mood data.classes=[bad,good]",
    ),
    "tagging": (
        ("bert", ""),
        {"text": "words", "label": "tags", "classes": TAGS},
        f"task=tagging data.text=words data.label=tags data.classes=[{','.join(TAGS)}]",
    ),
    "seq2seq": (("t5", "ForSeq2SeqLM"), {"text": ["line", "mood"]}, "data.text=[line,mood]"),
    "language_model": (("gpt2", "ForCausalLM"), {"text": "messages"}, "data.text=messages"),
}
ROWS = [
    {"who": who, "line": line, "mood": mood, "words": line.split(), "tags": tiny.tags_of(line)}
    | {"messages": tiny.chat(line, mood)}
    for who, line, mood in tiny.speeches(24, 6)
]
LINES = [json.dumps(row) for row in ROWS]


@pytest.fixture
def sites(network):
    def make(task, count=1, **policy):
        model, keys, columns = TASKS[task]
        keys = {"data": "rows.jsonl", "input_shape": None, "classes": None, "tasks": [task]} | keys
        keys |= {"models": [{"pretrained": "kept/base"}], "mechanisms": ["dp_sgd"]}
        net = network(count, **keys | policy)
        tiny.saved(net.folder / "servers-copy", *model)
        (net.folder / "held_out.jsonl").write_text("\n".join(LINES))
        for node in net.nodes:
            shutil.copytree(net.folder / "servers-copy", node.folder / "kept/base")
            (node.folder / "rows.jsonl").write_text("\n".join(LINES))
        return net, (
            f"model=huggingface model.pretrained=servers-copy finetune.lora.rank=2 {columns} "
            "data.path=held_out.jsonl dp=dp_sgd"
        )

    return make


def policy_of(node):
    return read_policy(node.folder / "policy.toml")


def terms_of(node):
    return json.loads(node.asked[-1].content["fitins.config"]["terms"])


@pytest.mark.parametrize("task", TASKS)
def test_nodes_train_an_adapter_as_a_simulation_does(sites, task):
    net, settings = sites(task, 2, min_noise=1e-9, max_epsilon=1e30)
    assert not command.main([str(net.nodes[0].folder / "policy.toml")])
    settings += " dp.noise_multiplier=1e-6 train.batch_size=24 train.optimizer=sgd train.lr=0.5"
    result = net.run(settings)
    assert net.replies() == [2]
    assert [node.spent()[0] for node in net.nodes] == [1, 1]
    simulated = fl_dp.run(
        f"{settings} data=file data.path=node-0/rows.jsonl data.test_path=held_out.jsonl rounds=1 "
        "clients.count=1 server.lr=1 server.momentum=0 report=false hydra.run.dir=simulated"
    )
    trained = torch.load(net.output / "model.pt")
    assert any("lora_B" in name and tensor.abs().max() > 1e-4 for name, tensor in trained.items())
    torch.testing.assert_close(trained, simulated.state_dict, atol=1e-5, rtol=0)
    assert result["scores"] == pytest.approx(simulated.scores, rel=1e-3)
    assert "servers-copy" not in json.dumps(terms_of(net.nodes[0]))
    sent = net.nodes[0].asked[-1].content["fitins.parameters"]
    assert len(sent) <= len(trained)


@pytest.mark.parametrize(
    ("policy", "overrides"),
    [
        ({"mechanisms": ["update_gaussian"]}, "dp=update_gaussian finetune.lora.freeze_a=true"),
        ({"trust": ["distributed"]}, "dp.trust=distributed"),
        ({"person": "who"}, "data.person=who finetune.lora.rank=null"),
    ],
)
def test_a_run_without_rows_resumes_and_its_export_predicts(sites, policy, overrides):
    net, settings = sites("tagging", 3, **policy)
    settings += f" data.path=null {overrides}"
    net.run(settings)
    result = net.run(f"{settings} resume={net.output} rounds=2")
    assert (result["status"], result["scores"], net.replies()) == ("finished", {}, [3, 3])
    assert not export.main([str(net.output), "handed"])
    assert len(fl_dp.predict("handed", "held_out.jsonl", model="servers-copy")) == len(ROWS)


def other_weights(folder):
    model = tiny.built("gpt2", "ForCausalLM")
    model.transformer.ln_f.bias.data += 1
    model.save_pretrained(folder)


def other_template(folder):
    tiny.tokenizer(chat_template=f"a {tiny.TEMPLATE}").save_pretrained(folder)


def changing(file, **changes):
    def alter(folder):
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))

    return alter


@pytest.mark.parametrize(
    "alter",
    [
        other_weights,
        other_template,
        changing("config.json", activation_function="relu"),
        changing("tokenizer.json", normalizer={"type": "Lowercase"}),
        changing("tokenizer_config.json", eos_token="[PAD]"),
    ],
)
def test_a_node_declines_any_model_but_those_that_it_lists(sites, alter):
    net, settings = sites("language_model")
    alter(net.folder / "servers-copy")
    with pytest.raises(RunError, match="none that the policy lists: base") as refusal:
        net.run(settings)
    assert "kept" not in str(refusal.value)
    assert net.nodes[0].spent() == (0, 0)
    models = [{"pretrained": name} for name in ("gone", "kept/base", "../servers-copy")]
    policy = (net.nodes[0].folder / "policy.toml").read_text()
    listed = ", ".join(f'{{pretrained = "{each["pretrained"]}"}}' for each in models)
    (net.nodes[0].folder / "policy.toml").write_text(
        policy.replace('{pretrained = "kept/base"}', listed)
    )
    assert net.run(settings)["status"] == "finished"


def test_the_digest_of_the_settings_names_nothing_that_is_stored(sites, monkeypatch):
    """So a run that was stored without one resumes, and its nodes find their state."""
    net, settings = sites("language_model")
    changing("config.json", transformers_version="4.0.0")(net.nodes[0].folder / "kept/base")
    net.run(settings)
    terms = terms_of(net.nodes[0])
    assert terms["text"].pop("settings")
    assert lasting_terms(json.dumps(terms_of(net.nodes[0]))) == json.dumps(terms)
    monkeypatch.setattr("fl_dp.flower.nodes.texts._settings_digest", lambda base: "another")
    assert net.run(f"{settings} resume={net.output} rounds=2")["status"] == "finished"


@pytest.mark.parametrize("mechanism", ["update_gaussian", "dp_sgd"])
def test_a_chat_that_cannot_train_is_dropped_alone_and_only_logged(sites, caplog, mechanism):
    net, settings = sites(
        "language_model", mechanisms=[mechanism], min_noise=1e-9, max_epsilon=1e30
    )
    (node,) = net.nodes
    strict = "{{ raise_exception('No system') if messages[0].role == 'system' }}" + tiny.TEMPLATE
    for folder in (net.folder / "servers-copy", node.folder / "kept/base"):
        tiny.tokenizer(chat_template=strict).save_pretrained(folder)
    settings += f" dp={mechanism} dp.noise_multiplier=1e-7 train.batch_size=32 train.optimizer=sgd"

    def trained(line):
        (node.folder / "rows.jsonl").write_text("\n".join([*LINES, line]))
        net.run(f"{settings} train.lr=0.5")
        return torch.load(net.output / "model.pt")

    wanted = trained("not JSON")
    assert any("lora_B" in name and tensor.abs().max() > 1e-4 for name, tensor in wanted.items())
    for role, cause in [("system", "No system"), ("gpt", "the role 'gpt'")]:
        line = json.dumps({"messages": [{"role": role, "content": "a"}]})
        torch.testing.assert_close(trained(line), wanted, atol=1e-5, rtol=0)
        assert cause in caplog.text and cause not in json.dumps(net.result())


def test_the_operator_is_told_if_no_chat_has_an_answer(sites):
    (node,) = sites("language_model")[0].nodes
    (node.folder / "rows.jsonl").write_text(json.dumps({"messages": tiny.chat("a day")}))
    with pytest.raises(InputError, match="role is assistant"):
        command.main([str(node.folder / "policy.toml")])


def test_terms_cannot_make_a_node_load_or_do_anything_else(sites):
    net, settings = sites("tagging", max_length=20)
    with pytest.raises(RunError, match="policy has max_length=20"):
        net.run(settings)
    net.run(f"{settings} data.max_length=20")
    terms, policy = terms_of(net.nodes[0]), policy_of(net.nodes[0])
    for section, change, message in [
        ("model", {"pretrained": str(net.folder / "servers-copy")}, "no model that a run names"),
        ("model", {"trust_remote_code": True}, "no model that a run names"),
        ("model", {"name": "linear"}, "holds text"),
        ("finetune", {"weights": "held_out.npz"}, "opens no file"),
        ("task", {"name": "language_model"}, "against the policy"),
        ("text", {"classes": TAGS[::-1]}, "The node has one text and the classes 'O'"),
        ("text", {"model": ""}, "none that the policy lists"),
        ("text", {"settings": ""}, "none that the policy lists"),
        ("text", {"max_length": None}, "policy has max_length"),
    ]:
        with pytest.raises(InputError, match=message):
            accepted_recipe(json.dumps(terms | {section: terms[section] | change}), policy)
    for purpose in get_args(Purpose):
        asking = terms | {"queries": [{"purpose": purpose, "noise": 1.0}]}
        with pytest.raises(InputError, match="does not suit these terms"):
            check_question(Request(1, query=0), accepted_recipe(json.dumps(asking), policy), policy)
    with pytest.raises(InputError, match="holds text"):
        accepted_recipe(json.dumps({k: v for k, v in terms.items() if k != "text"}), policy)
    net.nodes[0].set_policy(mechanisms=["dp_sgd"])
    with pytest.raises(InputError, match="names no text"):
        accepted_recipe(json.dumps(terms), policy_of(net.nodes[0]))


ODD_LINES = [
    "not JSON",
    json.dumps({key: {"a": [1]} for key in ROWS[0]}),
    json.dumps(dict.fromkeys(ROWS[0], "[" * 5000 + "]" * 5000)),
    json.dumps(dict.fromkeys(ROWS[0], "[" + "1+" * 5000 + "\\'" * 5000 + "]")),
    json.dumps(dict.fromkeys(ROWS[0], "\ud800\n" + LINES[0])),
    json.dumps(ROWS[0] | {"mood": "new", "tags": ["new"] * len(ROWS[0]["tags"])}),
    json.dumps(ROWS[0] | {"messages": [{"role": "user"}], "line": "a " * 999, "words": [None]}),
]


@pytest.mark.parametrize("task", TASKS)
def test_one_line_changes_neither_the_count_nor_the_others_gradients(sites, task):
    net, settings = sites(task)
    net.run(f"{settings} dp.clipping_norm=0.001")
    (node,) = net.nodes
    recipe = accepted_recipe(json.dumps(terms_of(node)), policy_of(node))
    recipe.network.load(recipe.network.initial, training=False)

    def total(lines):
        (node.folder / "rows.jsonl").write_text("\n".join(lines))
        examples = private_examples(policy_of(node), recipe.form)
        assert len(examples) == len(lines)
        rows = torch.arange(len(lines))
        chunks = example_gradients(recipe.network, examples, rows, 0, lambda _: None)
        return sum(clip_and_sum(recipe.plan.clipper, chunk)[0] for chunk in chunks)

    without = total(LINES)
    for line in ODD_LINES:
        moved = total([line, *LINES]) - without
        assert (moved - total([line])).norm() <= 1e-6
        assert moved.norm() <= 0.001001


@pytest.mark.parametrize("task", TASKS)
def test_parquet_gives_the_same_examples(sites, task):
    (node,) = sites(task)[0].nodes
    pd.DataFrame(ROWS).to_parquet(node.folder / "rows.parquet")
    policy = policy_of(node)
    wanted = private_examples(policy, node_form(policy, task)).read()
    text = (node.folder / "policy.toml").read_text()
    (node.folder / "policy.toml").write_text(text.replace("rows.jsonl", "rows.parquet"))
    assert private_examples(policy_of(node), node_form(policy, task)).read() == wanted
    assert None not in wanted


@pytest.mark.parametrize(
    ("policy", "line", "message"),
    [
        ({"data": "data.npz"}, "", "JSON Lines or Parquet"),
        ({"models": ["linear"]}, "", "pretrained models alone"),
        ({"models": [{"pretrained": "a/name-on-the-hub"}]}, "", "no such folder"),
        ({"classes": None}, "", "classes or tags stated alike"),
        ({"text": None}, "", "are for text"),
        ({"header": False}, "", "no use beside text"),
        ({}, ODD_LINES[-2], "row 25.*the tag 'new'"),
    ],
)
def test_the_operator_is_told_of_faults(sites, policy, line, message):
    (node,) = sites("tagging", **policy)[0].nodes
    (node.folder / "rows.jsonl").write_text("\n".join([*LINES, line]))
    with pytest.raises(InputError, match=message):
        command.main([str(node.folder / "policy.toml")])
