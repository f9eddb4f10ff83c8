"""Ordinary transformers and examples, each beside what the model itself gives for one example."""

import copy
import os

import pandas as pd
import pytest
import torch
from training.language import tiny
from training.models.plain_loops import NOISELESS, ONE_CLIENT, both_ways, said

import fl_dp


def losses_alone(model, inputs, labels):
    pairs = zip(inputs, labels, strict=True)
    return torch.stack([model(**one, labels=torch.tensor([y])).loss for one, y in pairs])


def assert_one_step(run, model, way, lengths=(5, 3, 6, 5, 4, 2)):
    tokens, plain = tiny.token_rows(lengths), copy.deepcopy(model).train()
    # A text may end in any token, also in one that could serve for padding.
    tokens[0][-1], tokens[1][-1] = plain.config.eos_token_id, plain.config.pad_token_id is not None
    labels = [n % 2 for n in range(len(tokens))]
    losses_alone(plain, ({"input_ids": ids[None]} for ids in tokens), labels).mean().backward()
    rows = [{"input_ids": ids, "labels": y} for ids, y in zip(tokens, labels, strict=True)]
    settings = f"{ONE_CLIENT} {NOISELESS[way]} train.lr=0.1 train.batch_size={len(rows)}"
    result = run(settings, model=model, train_data=rows, test_data=rows)
    for name, weight in plain.named_parameters():
        wanted = weight if weight.grad is None else weight - 0.1 * weight.grad
        assert torch.allclose(result.state_dict[name], wanted, atol=1e-5), name
    return result


@pytest.mark.slow_except("adapter-True-update")
@both_ways
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("lora", [True, False], ids=["adapter", "whole"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_transformer_trains_under_checkpointing(run, way, reentrant, lora):
    model = tiny.built("llama", "ForSequenceClassification", lora=lora)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    # Without its hook, the whole model would be taken for one that trains in buckets.
    model.enable_input_require_grads() if lora else model.disable_input_require_grads()
    assert "no gradient" not in said(assert_one_step(run, model, way))


@pytest.mark.slow_except("adapter-dp_sgd")
@both_ways
@pytest.mark.parametrize("lora", [True, False], ids=["adapter", "whole"])
def test_a_decoder_with_no_padding_token_classifies_by_each_last_token(run, way, lora):
    model = tiny.built("gpt2", "ForSequenceClassification", lora=lora)
    assert "slower" not in said(assert_one_step(run, model, way))
    assert model.config.pad_token_id is None


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """With token types, which tell the two texts apart."""
    folder = tiny.saved(tmp_path_factory.mktemp("pairs"), "bert", "ForSequenceClassification")
    tokenizer = tiny.tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    tokenizer.save_pretrained(folder)
    return folder, tiny.built("bert", "ForSequenceClassification").eval(), tokenizer


PAIRS = [("the king", ["is good", "was bad ."][n % 2], n % 2) for n in range(8)]
UNTRAINED = f"{ONE_CLIENT} dp=none train.lr=0 model=huggingface"


@pytest.mark.slow_except("keys0")
@pytest.mark.parametrize(
    "keys", [("text", "text_pair"), ("premise", "hypothesis"), ("sentence1", "sentence2"), None]
)
def test_both_texts_of_a_pair_reach_the_model(run, encoder, tmp_path, keys):
    folder, model, tokenizer = encoder
    rows = [dict(zip((*keys, "label"), pair, strict=True)) for pair in PAIRS] if keys else PAIRS
    result = run(f"{UNTRAINED} model.pretrained={folder}", train_data=rows, test_data=rows)
    inputs = [tokenizer([a], [b], return_tensors="pt") for a, b, _ in PAIRS]
    assert inputs[0]["token_type_ids"].any()
    losses = losses_alone(model, inputs, [y for *_, y in PAIRS])
    assert result.loss == pytest.approx(losses.mean().item(), rel=1e-5)
    table = pd.DataFrame(PAIRS, columns=[*(keys or ("text", "text_pair")), "label"])
    table.to_csv(tmp_path / "new.csv", index=False)
    for new in (table, tmp_path / "new.csv", [pair[:2] for pair in PAIRS]):
        chances = fl_dp.predict(result.folder, new).probability_1[1::2]
        assert chances.tolist() == pytest.approx((-losses[1::2]).exp().tolist(), rel=1e-4)
    with pytest.raises(ValueError, match="pairs"):
        fl_dp.predict(result.folder, ["the king"])


@pytest.mark.slow
def test_a_text_that_does_not_reach_the_model_is_named(run, encoder):
    settings = f"{UNTRAINED} model.pretrained={encoder[0]}"
    rows = [{"text": a, "reply": b, "label": y} for a, b, y in PAIRS]
    assert "'reply' do not reach" in said(run(settings, train_data=rows, test_data=rows))
    assert "reach" not in said(run(f"{settings} data.text=text", train_data=rows, test_data=rows))
    rows = [{"claim": a, "reply": b, "label": y} for a, b, y in PAIRS]
    with pytest.raises(ValueError, match="text and text_pair"):
        run(settings, train_data=rows, test_data=rows)


def test_no_remote_service_is_asked_to_convert_a_model():
    from fl_dp.base.hugging_face import loading

    before = dict(os.environ)
    with loading("a model", ""):
        assert os.environ["DISABLE_SAFETENSORS_CONVERSION"]
    assert dict(os.environ) == before
