"""One pass over a bucket gives each example the clipped gradient that a plain loop gives it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from training.language import tiny

from fl_dp.base.config.compose import load_config
from fl_dp.data.examples import Records
from fl_dp.experiments.preparation import Given, prepare
from fl_dp.privacy.contributions import SequenceGhost, clip_and_sum
from fl_dp.training.buckets import Buckets
from fl_dp.training.dp_sgd import example_gradients
from fl_dp.training.local import accumulated_gradients

LENGTHS = [2, 3, 5, 6, 7, 8, 9, 10, 13, 21, 33, tiny.POSITIONS]
LM, CLASSIFIER = "ForCausalLM", "ForSequenceClassification"
TAGGER, TEXT_TO_TEXT = "ForTokenClassification", "ForSeq2SeqLM"


def prepared(model, examples, overrides=""):
    config = load_config(f"dp=dp_sgd dp.clipping_norm=0.5 clients.count=1 {overrides}")
    setup = prepare(config, Given(model, examples, examples))
    setup.recipe.network.load(setup.recipe.network.initial, training=True)
    return setup


def examples_for(head):
    rows = tiny.token_rows(LENGTHS)
    if head == LM:
        return [{"input_ids": row} for row in rows]
    if head == TAGGER:
        return [{"input_ids": r, "labels": (r % 2).where(r < r.max(), -100).roll(1)} for r in rows]
    if head == TEXT_TO_TEXT:
        targets = tiny.token_rows(LENGTHS[3:] + LENGTHS[:3], seed=1)
        return [{"input_ids": r, "labels": t} for r, t in zip(rows, targets, strict=True)]
    return [{"input_ids": row, "label": n % 2} for n, row in enumerate(rows)]


def plain_gradient(model, example):
    """By transformers' own loss, on the example alone and without padding."""
    ids = example["input_ids"][None]
    if "label" in example:
        loss = cross_entropy(model(input_ids=ids).logits, torch.tensor([example["label"]]))
    else:
        loss = model(input_ids=ids, labels=example.get("labels", ids[0])[None]).loss
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights)]).double()


def clipped_one_by_one(setup, examples):
    """Each example with its share of the sum that its micro-batch adds."""
    network, clipper = setup.recipe.network, setup.recipe.plan.clipper
    task = network.fed_task
    encoded = [task.encoded(example) for example in examples]
    places = {id(one): place for place, one in enumerate(encoded)}
    buckets = Buckets(network, task, len(examples))
    for group in buckets.groups(encoded):
        tensors = buckets.gradients(group)
        for one, alone in zip(group, np.eye(len(group)), strict=True):
            yield examples[places[id(one)]], clip_and_sum(clipper, tensors, alone)[0]


@pytest.mark.slow_except("gpt2-ForCausalLM-{}-*", "bert-*-{}-lora")
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all_weights"])
@pytest.mark.parametrize(
    ("kind", "head", "changes"),
    [
        ("gpt2", LM, {}),
        # Wide enough for ghost clipping in each linear layer, and for oneDNN's products.
        ("gpt2", LM, {"width": 192}),
        ("gpt2", LM, {"tie_word_embeddings": False}),
        ("gpt2", CLASSIFIER, {"pad_token_id": 0}),
        ("bert", CLASSIFIER, {}),
        ("bert", CLASSIFIER, {"width": 192}),
        ("llama", LM, {}),
        ("bert", TAGGER, {}),
    ],
    ids=str,
)
def test_each_clipped_gradient_is_that_of_a_plain_loop(kind, head, changes, lora):
    model, examples = tiny.built(kind, head, lora, **changes), examples_for(head)
    setup = prepared(model, examples)
    assert setup.recipe.network.fast_paths.buckets
    clipped, found = 0, list(clipped_one_by_one(setup, examples))
    for example, gradient in found:
        wanted = plain_gradient(model, example)
        clipped += wanted.norm() > 0.5
        wanted *= min(1, 0.5 / wanted.norm())
        assert (gradient - wanted).norm() <= 1e-5 * max(wanted.norm(), 0.5)
        assert gradient.norm() <= 0.5
    assert len(found) == len(examples)
    assert clipped


@pytest.mark.slow_except("t5-lora")
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all_weights"])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_each_source_and_target_is_clipped_as_in_a_plain_loop(kind, lora):
    """Their embeddings are tied. Those of positions have no row for an example, so need a loop."""
    model, examples = tiny.built(kind, TEXT_TO_TEXT, lora), examples_for(TEXT_TO_TEXT)
    setup = prepared(model, examples)
    network, rows = setup.recipe.network, torch.arange(len(examples))
    assert network.fast_paths.buckets == lora
    wanted = [g * min(1, 0.5 / g.norm()) for g in (plain_gradient(model, e) for e in examples)]
    chunks = example_gradients(network, Records.of(examples), rows, 0, pytest.fail)
    total = sum(clip_and_sum(setup.recipe.plan.clipper, chunk)[0] for chunk in chunks)
    assert (total - sum(wanted)).norm() <= 1e-5 * sum(wanted).norm()
    for example, gradient in clipped_one_by_one(setup, examples) if lora else ():
        own = next(g for g, e in zip(wanted, examples, strict=True) if e is example)
        assert (gradient - own).norm() <= 1e-5 * 0.5


def test_a_targets_padding_follows_from_its_own_example():
    examples = examples_for(TEXT_TO_TEXT) + [
        {"input_ids": torch.ones(33).long(), "labels": row} for row in tiny.token_rows(LENGTHS)
    ]
    network = prepared(tiny.built("t5", TEXT_TO_TEXT, True), examples).recipe.network
    task = network.fed_task
    for group in Buckets(network, task, len(examples)).groups(map(task.encoded, examples)):
        width = task.feed.bucket(group[0].length)
        together = task.stacked(group, width)[1]
        for row, one in zip(together, group, strict=True):
            assert torch.equal(row, task.stacked([one], width)[1][0])


def test_with_all_weights_no_large_gradient_is_formed():
    examples = examples_for(LM)[:6]
    network = prepared(tiny.built("gpt2", LM, width=192, vocab_size=200), examples).recipe.network
    for chunk in example_gradients(network, Records.of(examples), torch.arange(6), 0, print):
        kinds = [isinstance(tensor, SequenceGhost) for tensor in chunk]
        assert kinds == [weight.dim() == 2 for weight in network.trainable]


def test_memory_does_not_grow_with_the_batch():
    examples = [{"input_ids": row} for row in tiny.token_rows([17] * 300)]
    network = prepared(tiny.built("gpt2", LM, True), examples).recipe.network
    chunks = example_gradients(network, Records.of(examples), torch.arange(300), 0, print)
    assert [len(chunk[0].norms(2)) for chunk in chunks] == [64] * 4 + [44]


def test_an_example_that_fails_counts_as_zero_and_leaves_the_others_alone():
    examples = examples_for(CLASSIFIER)
    setup, errors = prepared(tiny.built("bert", CLASSIFIER, True), examples), []

    def total(some):
        rows, clipper = torch.arange(len(some)), setup.recipe.plan.clipper
        chunks = example_gradients(setup.recipe.network, Records.of(some), rows, 0, errors.append)
        return sum(clip_and_sum(clipper, chunk)[0] for chunk in chunks)

    bad = [
        {"input_ids": torch.tensor([1, 2, 999, 3, 4]), "label": 0},
        {"input_ids": torch.tensor([1, 2, 3, 3, 4]), "label": 7},
        {"input_ids": torch.tensor([1, 2, 3, 3, 4]), "label": [0, 1]},
        {"input_ids": torch.ones(tiny.POSITIONS + 1, dtype=torch.long), "label": 0},
        {"input_ids": None, "label": 0},
    ]
    assert torch.allclose(total([*bad, *examples]), total(examples), atol=1e-6)
    assert len(errors) == len(bad)


@pytest.mark.slow_except("lora")
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all_weights"])
def test_a_model_that_routes_tokens_among_experts_goes_example_by_example(lora):
    model, examples = tiny.built("mixtral", LM, lora), examples_for(LM)[:4]
    setup = prepared(model, examples)
    assert not setup.recipe.network.fast_paths.buckets
    assert any("slower way" in warning for warning in setup.warnings)
    chunks = example_gradients(
        setup.recipe.network, Records.of(examples), torch.arange(4), 0, print
    )
    wanted = [plain_gradient(model, example) for example in examples]
    total = sum(clip_and_sum(setup.recipe.plan.clipper, chunk)[0] for chunk in chunks)
    assert torch.allclose(total, sum(g * min(1, 0.5 / g.norm()) for g in wanted), atol=1e-5)


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_examples_share_no_coin_of_layerdrop(rate):
    model = tiny.built("opt", LM, True, layerdrop=rate)
    assert prepared(model, examples_for(LM)).recipe.network.fast_paths.buckets == (not rate)


def test_a_hook_of_the_users_keeps_a_model_out_of_the_buckets():
    model = tiny.built("gpt2", LM)
    model.transformer.ln_f.register_forward_hook(
        lambda layer, given, out: out - out.mean(dim=0) / 1e5
    )
    assert not prepared(model, examples_for(LM)).recipe.network.fast_paths.buckets


@pytest.mark.parametrize(("kind", "head"), [("gpt2", LM), ("bert", CLASSIFIER)])
def test_without_dp_sgd_micro_batches_add_up_to_the_padded_batch(kind, head):
    model, examples = tiny.built(kind, head, width=192), examples_for(head)
    network = prepared(model, examples, "dp=none").recipe.network
    found = accumulated_gradients(network, network.fed_task, Records.of(examples))
    rows = [example["input_ids"] for example in examples]
    padded = torch.nn.utils.rnn.pad_sequence(rows, True, -100)
    labels = padded if head == LM else torch.tensor([example["label"] for example in examples])
    loss = model(input_ids=padded.clamp(min=0), attention_mask=padded >= 0, labels=labels).loss
    for one, wanted in zip(found, torch.autograd.grad(loss, list(model.parameters())), strict=True):
        assert torch.allclose(one, wanted, atol=1e-5)


def test_a_bucket_follows_from_the_length_and_wastes_little():
    feed = prepared(tiny.built("gpt2", LM), examples_for(LM)).recipe.network.task.feed
    assert max(map(feed.bucket, range(1, tiny.POSITIONS + 1))) == tiny.POSITIONS
    unlimited = replace(feed, limit=None)
    for length in range(1, 5000):
        assert length <= unlimited.bucket(length) <= max(length + 3, 1.25 * length)
        assert unlimited.bucket(unlimited.bucket(length)) == unlimited.bucket(length)
