import json
import math
import shutil
from pathlib import Path

import pandas as pd
import peft
import pytest
import torch
import transformers
from training.language import tiny

import fl_dp
from fl_dp.base.config.compose import load_config
from fl_dp.base.errors import InputError
from fl_dp.experiments.preparation import prepare
from fl_dp.results.handover.export import export

LEARNING = "dp=none train.optimizer=adam train.lr=0.02 server.lr=1 server.momentum=0"


def held_out(overrides):
    return prepare(load_config(overrides)).data.held_out.read()


def plain_perplexity(model, texts):
    """With transformers alone, a text at a time."""
    total = count = 0
    for text in texts:
        ids = tiny.tokenizer()(text, return_tensors="pt").input_ids
        total += model(input_ids=ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        count += ids.shape[1] - 1
    return math.exp(total / count)


@pytest.mark.slow
def test_perplexity_is_over_tokens_and_scores_no_padding(run, speaking, gpt2):
    result = run(f"{speaking} rounds=0")
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
    assert list(result.scores) == ["perplexity", "accuracy", "loss"]
    wanted = plain_perplexity(model, held_out(speaking))
    assert result.scores["perplexity"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("freeze_a", [False, True])
def test_the_adapter_gives_the_runs_perplexity_in_plain_peft(run, speaking, gpt2, freeze_a):
    speaking += f" finetune.lora.freeze_a={freeze_a} finetune.lora.targets=[c_attn,c_fc]"
    result, untrained = run(f"{speaking} {LEARNING} rounds=5"), run(f"{speaking} rounds=0")
    assert result.scores["perplexity"] < 0.9 * untrained.scores["perplexity"]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(result.folder / "adapter")
    wanted = plain_perplexity(model, held_out(speaking))
    assert result.scores["perplexity"] == pytest.approx(wanted, rel=1e-5)
    stored = torch.load(result.folder / "model.pt")
    assert stored.keys() == result.state_dict.keys()
    assert len(stored) == 8
    assert all("lora_" in name for name in stored)
    unchanged = {name for name in stored if torch.equal(stored[name], untrained.state_dict[name])}
    assert unchanged == {name for name in stored if freeze_a and "lora_A" in name}
    assert (result.base_model["name"], result.base_model["revision"]) == (str(gpt2), None)


@pytest.mark.slow
@pytest.mark.parametrize("base", ["bert", "gpt2"])
def test_a_classifiers_adapter_holds_its_head(run, classifying, base, request):
    folder = request.getfixturevalue(base)
    classifying += f" model.pretrained={folder}"
    result = run(f"{classifying} {LEARNING} train.epochs=4")
    assert result.accuracy > 0.9
    assert all("lora_" in name or "modules_to_save" in name for name in result.state_dict)
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(result.folder / "adapter")
    texts, labels = zip(*held_out(classifying), strict=True)
    tokens = [tiny.tokenizer()(text, return_tensors="pt").input_ids for text in texts]
    logits = torch.cat([model(input_ids=ids).logits for ids in tokens])
    loss = torch.nn.functional.cross_entropy(logits, torch.stack(labels))
    assert result.loss == pytest.approx(loss.item(), abs=1e-5)
    predicted = fl_dp.predict(result.folder, list(texts))
    assert predicted.probability_good.to_numpy() == pytest.approx(
        logits.softmax(1)[:, 1].detach().numpy(), abs=1e-5
    )


@pytest.mark.slow
def test_only_the_adapter_and_the_head_are_released(classifying):
    plan = prepare(load_config(classifying)).recipe.plan
    assert sum(plan.clipper.sizes) == 2 * 2 * (2 * 2 * 32) + 2 * 33


@pytest.mark.slow_except("dp.trust=local")
@pytest.mark.parametrize(
    "privacy",
    [
        "dp.trust=local",
        "dp.trust=distributed",
        "dp.trust=central dp.target_epsilon=3",
        "dp.trust=central dp.bands=2",
        "dp.trust=central dp.adaptive.enabled=true",
        "dp=update_laplace dp.laplace_scale=0.01 dp.clip_scope=per_layer",
        "dp=post_training_gaussian",
        "dp=post_training_laplace dp.laplace_scale=0.01",
        "dp=dp_sgd train.batch_size=2",
        "dp=dp_sgd train.batch_size=2 precision=bfloat16 dp.clip_scope=per_layer",
        "algorithm=scaffold precision=bfloat16",
        "precision=float64 finetune.lora.rank=null",
    ],
)
def test_every_mechanism_resumes_to_the_same_model(run, speaking, privacy, tmp_path):
    whole = run(f"{speaking} {privacy}")
    assert whole.privacy["public"]["epsilon"] > 0

    def stop(row):
        assert not (tmp_path / "run-1" / "frozen.pt").exists()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(f"{speaking} {privacy}", on_round=stop)
    resumed = run(f"resume={tmp_path / 'run-1'}")
    assert (resumed.scores, resumed.privacy) == (whole.scores, whole.privacy)
    assert all(map(torch.equal, resumed.state_dict.values(), whole.state_dict.values()))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["speaking", "classifying"])
def test_clients_that_take_one_step_share_their_passes(run, task, request):
    settings = f"{request.getfixturevalue(task)} train.max_examples=3 precision=float64"
    settings += " dp.trust=central dp.clipping_norm=0.3 dp.noise_multiplier=0.01 rounds=3"
    alone, together = run(settings), run(f"{settings} engine=auto")
    assert together.config["engine"] == "batched"
    assert together.privacy == alone.privacy
    for name, tensor in alone.state_dict.items():
        assert torch.allclose(tensor, together.state_dict[name], rtol=0, atol=1e-9)
    assert run(f"{settings} engine=auto resume={together.folder} rounds=4").rounds_completed == 4


@pytest.mark.slow_except("train.epochs=2")
@pytest.mark.parametrize(
    "change",
    ["train.epochs=2", "precision=bfloat16", "algorithm=scaffold", "model.pretrained={dropping}"],
)
def test_any_other_clients_go_one_by_one(run, speaking, change, tmp_path):
    dropping = tiny.saved(tmp_path / "base", "gpt2", "ForCausalLM", resid_pdrop=1e-6)
    settings = f"{speaking} train.max_examples=3 rounds=0 {change.format(dropping=dropping)}"
    assert run(f"{settings} engine=auto").config["engine"] == "parallel"


@pytest.mark.slow
def test_dropout_is_the_models_own_unless_turned_off(run, speaking, tmp_path):
    base = tiny.saved(tmp_path / "base", "gpt2", "ForCausalLM", resid_pdrop=0.5, attn_pdrop=0.5)
    usual, dropping, without = (
        run(f"{speaking} {LEARNING} {more}").loss
        for more in ("", f"model.pretrained={base}", f"model.pretrained={base} model.dropout=false")
    )
    assert usual == without != dropping


@pytest.mark.slow
def test_bfloat16_narrows_the_frozen_weights_alone(run, speaking):
    network = prepare(load_config(f"{speaking} precision=bfloat16")).recipe.network
    assert network.module.get_input_embeddings().weight.dtype == torch.bfloat16
    assert {weight.dtype for weight in network.trainable} == {torch.float32}
    narrow, wide = (run(f"{speaking} precision={each}") for each in ("bfloat16", "float32"))
    assert {tensor.dtype for tensor in narrow.state_dict.values()} == {torch.float32}
    assert narrow.loss != wide.loss == pytest.approx(narrow.loss, rel=0.01)
    assert narrow.privacy == wide.privacy


@pytest.mark.slow
def test_a_resumed_run_refuses_another_base(run, speaking, gpt2, tmp_path):
    base = shutil.copytree(gpt2, tmp_path / "base")
    result = run(f"{speaking} model.pretrained={base}")
    tiny.tokenizer(tiny.WORDS[::-1]).save_pretrained(base)
    with pytest.raises(InputError, match="is not what"):
        run(f"resume={result.folder} rounds=3")
    tiny.tokenizer().save_pretrained(base)
    model = tiny.built("gpt2", "ForCausalLM", width=128)
    model.save_pretrained(base)
    with pytest.raises(InputError, match=r"is not what|frozen tensors"):
        run(f"resume={result.folder} rounds=3")


@pytest.mark.slow
def test_a_run_goes_on_from_the_model_of_another(run, speaking):
    first = run(f"{speaking} {LEARNING}")
    second = run(f"{speaking} rounds=0 seed=1 finetune.weights={first.folder / 'model.pt'}")
    assert second.scores == first.scores
    with pytest.raises(InputError, match="does not fit the model"):
        run(f"{speaking} finetune.lora.rank=3 finetune.weights={first.folder / 'model.pt'}")


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "finetune.lora.rank=null", "precision=bfloat16"])
def test_predict_gives_each_texts_perplexity_and_next_token(run, speaking, more, tmp_path):
    result, texts = run(f"{speaking} {LEARNING} {more}"), held_out(speaking)
    file = tiny.write_table(tmp_path / "new.csv", [[text] for text in [*texts, "the"]], ["Line"])
    table = fl_dp.predict(result.folder, file)
    assert set(table.prediction) <= {*tiny.WORDS, *tiny.SPECIAL}
    assert table.tokens.iloc[-1] == 0
    assert math.isnan(table.perplexity.iloc[-1])
    loss = (table.perplexity.map(math.log) * table.tokens).sum() / table.tokens.sum()
    assert loss == pytest.approx(result.loss, abs=1e-2 if "bfloat" in more else 1e-5)


@pytest.mark.slow
def test_an_export_has_the_adapter_and_no_path(run, classifying, bert, gpt2, table, tmp_path):
    result = run(f"{classifying} dp=dp_sgd dp.secure_rng=true data.classes=[bad,good]")
    export(result.folder, out := tmp_path / "export")
    files = [file for file in out.rglob("*") if file.is_file()]
    assert {"adapter_config.json", "adapter_model.safetensors"} < {file.name for file in files}
    assert not any(str(bert).encode() in file.read_bytes() for file in files)
    assert "further limit" not in (out / "statement.yaml").read_text()
    with pytest.raises(InputError, match="Name that model's folder with --model"):
        fl_dp.predict(out, table)
    with pytest.raises(InputError, match="not the model that this run began from"):
        fl_dp.predict(out, table, model=str(gpt2))
    assert fl_dp.predict(out, table, model=str(bert)).equals(fl_dp.predict(result.folder, table))
    (result.folder / "adapter" / "adapter_model.safetensors").write_bytes(b"of another run")
    with pytest.raises(InputError, match="is not the adapter"):
        export(result.folder, tmp_path / "second")


@pytest.mark.slow
def test_the_report_leads_with_the_perplexity(run, speaking):
    page = (run(f"{speaking} report=true").folder / "report.html").read_text()
    assert 0 < page.index("erplexity") < page.index("ccuracy")


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.pretrained=null", "needs model.pretrained"),
        ("model.pretrained=/no/such/model", "no such folder"),
        ("model.pretrained={empty}", "has no config.json"),
        ("model.pretrained={bert}", "needs a causal model"),
        ("+model.trust_remote_code=true", "not a config key"),
        ("data.max_length=39", "more than the model takes, which is 38"),
        ("data.text=lines", "Did you mean 'line'"),
        (
            "data.text=null data.label=mood data.ignore=[line] task=auto",
            "takes (text|numbers)|no feature",
        ),
        ("data.label=mood task=language_model", "has no label"),
        ("task=regression", "needs data.label"),
        ("finetune.lora.targets=[c_attn,query]", "no layer's name ends in 'query'.*'c_fc'"),
        ("dp=dp_sgd train.max_examples=2", "one would displace another"),
        ("engine=batched", "must take one step of SGD.*Use engine=inprocess"),
    ],
)
def test_bad_input_is_named(run, speaking, change, message, bert, tmp_path):
    with pytest.raises(InputError, match=message):
        run(f"{speaking} {change.format(bert=bert, empty=tmp_path)}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.pretrained=gpt2", "is a key of model=huggingface"),
        ("finetune.lora.rank=2", "starts from random weights"),
        ("data=file data.path={table} data.text=line", "Add model=huggingface"),
        ("model=huggingface model.pretrained={bert}", "takes text"),
        ("task=language_model", "does not apply to data=mnist_5k"),
    ],
)
def test_half_of_the_settings_is_named(run, overrides, message, table, bert):
    with pytest.raises(InputError, match=message):
        run(overrides.format(table=table, bert=bert))


def test_a_folder_without_its_tokeniser_or_with_a_damaged_file_is_named(run, speaking, tmp_path):
    tiny.built("gpt2", "ForCausalLM").save_pretrained(base := tmp_path / "base")
    with pytest.raises(InputError, match="tokeniser"):
        run(f"{speaking} model.pretrained={base}")
    (base / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="Cannot load a causal language model"):
        run(f"{speaking} model.pretrained={base}")


def test_code_that_a_folder_names_is_never_run(run, speaking, gpt2, tmp_path):
    base = shutil.copytree(gpt2, tmp_path / "base")
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    named = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (base / "config.json").write_text(json.dumps(named))
    with pytest.raises(InputError, match="Cannot load the config"):
        run(f"{speaking} model.pretrained={base}")
    assert not (tmp_path / "ran").exists()


def test_without_the_extra_one_message_says_what_to_install(run, speaking, monkeypatch):
    monkeypatch.setattr("fl_dp.base.hugging_face.find_spec", lambda name: None)
    for overrides in (speaking, "data=huggingface data.path=glue"):
        with pytest.raises(InputError, match=r"pip install '\.\[hf\]'$"):
            run(overrides)


def test_an_export_of_format_1_still_predicts():
    stored = Path(__file__).parents[2] / "fixtures/pretrained_v1"
    texts = ["the king is good", "bad night"]
    found = fl_dp.predict(stored / "export", texts, model=str(stored / "base"))
    pd.testing.assert_frame_equal(found, pd.read_csv(stored / "predictions.csv"), atol=1e-5)
