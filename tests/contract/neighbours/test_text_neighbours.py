"""The test of neighbours on text, where padding and micro-batches could join the units."""

import itertools

import pytest
import torch
from federation.parts import play
from training.language import tiny

from fl_dp.base.config.compose import load_config
from fl_dp.data.examples import Records
from fl_dp.experiments.preparation import Given, prepare
from fl_dp.federation.engines.base import SimulatedClients
from fl_dp.federation.engines.choice import open_engine
from fl_dp.federation.strategy import PrivateFedAvg
from fl_dp.privacy.contributions import clip_and_sum
from fl_dp.training.dp_sgd import example_gradients

BOUND, ROUNDING, CROWD = 0.01, 1.001, 150
MODELS = {
    "gpt2_lora": ("gpt2", "ForCausalLM", True),
    "gpt2_all": ("gpt2", "ForCausalLM", False),
    "bert_lora": ("bert", "ForSequenceClassification", True),
    "bert_all": ("bert", "ForSequenceClassification", False),
    "tagger_lora": ("bert", "ForTokenClassification", True),
    "t5_lora": ("t5", "ForSeq2SeqLM", True),
}
# What the unit might hold. The crowd fills its buckets exactly, so none of it has padding.
TEXTS = {
    "padded": [5, 6, 7, 8, 9, 10],
    "as_long_as_the_crowd": [5, 6, 7, 8, 9, 10, 11, 12, 13],
    "longest": [7] * tiny.POSITIONS,
    "one_token": [4],
    "empty": [],
    "unknown_token": [5, 6, 999, 8, 9, 10, 11],
    "too_long": [7] * 100,
}


def example(tokens, head, label=0):
    ids = {"input_ids": torch.as_tensor(tokens, dtype=torch.long)}
    if head == "ForTokenClassification":
        return ids | {"labels": (ids["input_ids"] + label) % 2}
    if head == "ForSeq2SeqLM":
        return ids | {"labels": ids["input_ids"].flip(0)[label:]}
    return ids if head == "ForCausalLM" else ids | {"label": label}


def crowd(head, size):
    """Alike, so that any change in how they are rounded adds up."""
    (tokens,) = tiny.token_rows([9 if head == "ForCausalLM" else 8])
    return [example(tokens, head, 1)] * size


def prepared(name, overrides, train):
    kind, head, lora = MODELS[name]
    config = load_config(f"dp.clipping_norm={BOUND} rounds=1 dp.secure_rng=false {overrides}")
    return prepare(config, Given(tiny.built(kind, head, lora, width=64), train, crowd(head, 4)))


@pytest.mark.slow_except("gpt2_lora-float32-buckets")
@pytest.mark.parametrize("buckets", [True, False], ids=["buckets", "loop"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_one_text_moves_a_step_of_dp_sgd_by_at_most_the_bound(name, precision, buckets):
    head = MODELS[name][1]
    others = crowd(head, CROWD if buckets else 3)
    setup = prepared(name, f"dp=dp_sgd clients.count=1 precision={precision}", others)
    network, clipper = setup.recipe.network, setup.recipe.plan.clipper
    assert network.fast_paths.buckets
    network.fast_paths.buckets = buckets
    network.load(network.initial, training=True)

    def total(examples):
        rows = torch.arange(len(examples))
        chunks = example_gradients(network, Records.of(examples), rows, 0, lambda _: None, CROWD)
        return sum(clip_and_sum(clipper, chunk)[0] for chunk in chunks)

    without, moves = total(others), []
    for tokens in TEXTS.values():
        unit = example(tokens, head)
        moved = total([unit, *others]) - without
        # Stronger than the bound: the others add just what they added before.
        assert (moved - total([unit])).norm() <= (ROUNDING - 1) * BOUND
        moves.append(float(moved.norm()))
    assert 0.9 * BOUND < max(moves) <= ROUNDING * BOUND


@pytest.mark.slow_except("bert_all-engine=batched")
@pytest.mark.parametrize("how", ["precision=float32", "precision=bfloat16", "engine=batched"])
@pytest.mark.parametrize("name", ["gpt2_lora", "bert_all", "tagger_lora", "t5_lora"])
def test_one_users_texts_move_a_round_by_at_most_the_bound(name, how):
    head = MODELS[name][1]
    users = {str(user): crowd(head, 3) for user in range(4)}
    overrides = (
        f"{how} dp.trust=central clients.sampling=cyclic clients.per_round=4 "
        "server.lr=1 server.momentum=0 train.max_examples=2"
    )
    setup = prepared(name, overrides, users)
    recipe, network = setup.recipe, setup.recipe.network

    def noised_sum(tokens):
        examples = Records.of([example(tokens, head)] * 3 + crowd(head, 9))
        strategy = PrivateFedAvg(recipe.plan, recipe.config.server, network.layout, network.initial)
        with open_engine(SimulatedClients(recipe, examples, setup.partition)) as engine:
            play(strategy, engine)
        assert {array.dtype.name for array in strategy.arrays} == {"float32"}
        return 4 * network.layout.flatten(strategy.arrays).double()

    sums = [noised_sum(TEXTS[text]) for text in ("padded", "longest", "one_token", "empty")]
    moves = [float((one - other).norm()) for one, other in itertools.combinations(sums, 2)]
    assert 0.1 * BOUND < max(moves) <= 2 * BOUND * ROUNDING


def summed(setup, examples, errors=None):
    network, rows = setup.recipe.network, torch.arange(len(examples))
    note = (lambda _: None) if errors is None else errors.append
    chunks = example_gradients(network, Records.of(examples), rows, 0, note, len(examples))
    return sum(clip_and_sum(setup.recipe.plan.clipper, chunk)[0] for chunk in chunks)


def in_training(model, examples, overrides=""):
    config = load_config(f"dp=dp_sgd clients.count=1 {overrides}")
    setup = prepare(config, Given(model, examples, examples))
    setup.recipe.network.load(setup.recipe.network.initial, training=False)
    return setup


LONG = " ".join(["the queen"] * 200)
# The model, its overrides, what the crowd holds, and what the unit might.
RAW = {
    "tagging": (
        ("bert", ""),
        "task=tagging data.classes=[O,X]",
        (["the", "king", "is", "good"], ["O", "X", "O", "O"]),
        [
            *((words, ["X"] * len(words)) for words in (["day"], ["day, night", ""], LONG.split())),
            (["the", "king"], [-100, -100]),
            (["the", "king"], ["O", "a tag of its own"]),
            (["the", "king"], [0, 7]),
            (["the", "king"], ["O"]),
        ],
    ),
    "seq2seq": (
        ("t5", "ForSeq2SeqLM"),
        "task=seq2seq data.max_length=32",
        ("the king is good , and the queen is fair", "good day"),
        [
            # Its source is as long as the crowd's, and its target far longer.
            ("the fool is bad , and the night is foul", "the fool is bad , and the night is foul"),
            *((a, b) for a in ("", LONG) for b in ("", LONG)),
            ("the king", None),
        ],
    ),
    "chats": (
        ("gpt2", "ForCausalLM"),
        "task=language_model",
        tiny.chat("the king is", "good"),
        [
            *(tiny.chat(*turns) for turns in ([LONG, "a"], ["a", LONG], ["a"], ["a", "day"] * 99)),
            *((a, b) for a in ("", LONG) for b in ("", LONG)),
            "a plain text",
            [{"role": "assistant"}, 7],
        ],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", RAW)
def test_one_sentence_target_or_chat_leaves_the_others_gradients_alone(tmp_path, name, precision):
    model, overrides, usual, units = RAW[name]
    others = [usual] * 20
    config = load_config(
        f"dp=dp_sgd clients.count=1 dp.clipping_norm={BOUND} precision={precision} {overrides} "
        f"model=huggingface model.pretrained={tiny.saved(tmp_path, *model)} finetune.lora.rank=2"
    )
    setup = prepare(config, Given(None, others, others[:4]))
    setup.recipe.network.load(setup.recipe.network.initial, training=True)
    assert setup.recipe.network.fast_paths.buckets

    def total(examples):
        rows, network = torch.arange(len(examples)), setup.recipe.network
        chunks = example_gradients(network, Records.of(examples), rows, 0, lambda _: None, 20)
        return sum(clip_and_sum(setup.recipe.plan.clipper, chunk)[0] for chunk in chunks)

    without, moves = total(others), []
    for unit in units:
        moved = total([unit, *others]) - without
        assert (moved - total([unit])).norm() <= (ROUNDING - 1) * BOUND
        moves.append(float(moved.norm()))
    assert 0.9 * BOUND < max(moves) <= ROUNDING * BOUND


@pytest.mark.slow
def test_a_short_text_does_not_switch_the_attention_of_later_clients():
    head = "ForSequenceClassification"
    long, short = ([example(row, head)] * 4 for row in tiny.token_rows([30, 3]))
    network = in_training(tiny.built("big_bird", head), long, "dp=none").recipe.network

    def loss(examples):
        network.load(network.initial, training=False)
        return network.loss(network.batch(Records.of(examples))).item()

    before = loss(long)
    loss(short)
    assert loss(long) == before


def test_a_long_text_does_not_stretch_the_positions_of_later_examples():
    import peft

    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    config = tiny.settings("llama").to_dict() | {"rope_parameters": rope}
    model = tiny.built("llama", "ForCausalLM")
    model = type(model)(type(model.config).from_dict(config | {"initializer_range": 0.3}))
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=16)
    others = crowd("ForCausalLM", 4)
    setup = in_training(peft.get_peft_model(model, prefix), others)
    before = summed(setup, others)
    summed(setup, [example(TEXTS["longest"], "ForCausalLM")])
    assert torch.equal(summed(setup, others), before)


@pytest.mark.slow
def test_a_text_whose_bucket_is_too_wide_for_the_model_still_trains():
    head, errors = "ForSequenceClassification", []
    setup = in_training(tiny.built("roberta", head), crowd(head, 4), "precision=bfloat16")
    assert setup.recipe.network.fast_paths.buckets
    assert summed(setup, [example([5] * (tiny.POSITIONS - 4), head)], errors).any()
    assert not errors
