"""Published models, by name. Each test skips if its model cannot be downloaded."""

import importlib.util
import math
from pathlib import Path

import huggingface_hub
import peft
import pytest
from training.language import tiny
from training.language.test_example_gradients import clipped_one_by_one, plain_gradient

from fl_dp.base.config.compose import load_config
from fl_dp.base.config.schema import PretrainedConfig
from fl_dp.experiments.preparation import prepare
from fl_dp.training.evaluation import evaluate
from fl_dp.training.pretrained import Base

pytestmark = pytest.mark.slow
GPT2, E5 = "distilbert/distilgpt2", "intfloat/e5-small-v2"
T5 = "google-t5/t5-small"


def downloaded(name):
    try:
        # Without a network, the libraries would try each file again and again.
        if not huggingface_hub.constants.HF_HUB_OFFLINE:
            huggingface_hub.get_hf_file_metadata(
                huggingface_hub.hf_hub_url(name, "config.json"), timeout=30
            )
        base = Base.of(PretrainedConfig(pretrained=name))
        assert base.tokenizer and base.model("text", 2)
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return base


def test_the_shakespeare_preset_learns_and_its_adapter_loads_by_name(run, tmp_path):
    base = downloaded(GPT2)
    plays = tiny.write_table(tmp_path / "plays.csv", header=("role", "text", "mood"))
    settings = f"+experiment=shakespeare_eps8 data.path={plays} clients.per_round=18 rounds=4"
    # Where nothing trains, it need not be tried whether clients can share their passes.
    untrained = f"{settings} engine=inprocess"
    before = run(f"{untrained} rounds=0")
    after = run(f"{settings} dp.target_epsilon=null dp.noise_multiplier=0.01")
    assert after.scores["perplexity"] < 0.5 * before.scores["perplexity"]
    assert (after.config["engine"], len(after.base_model["revision"])) == ("batched", 40)
    assert sum(file.stat().st_size for file in after.folder.rglob("*")) < 20e6
    model = peft.AutoPeftModelForCausalLM.from_pretrained(after.folder / "adapter")
    losses = []
    for text in prepare(load_config(untrained)).data.held_out.read():
        ids = base.tokenizer(text, return_tensors="pt").input_ids
        losses += [model(input_ids=ids, labels=ids).loss.item()] * (ids.shape[1] - 1)
    assert after.scores["perplexity"] == pytest.approx(
        math.exp(sum(losses) / len(losses)), abs=1e-3
    )


# Over all weights, even torch's own float32 gradient is up to 1.4e-5 from the true one.
@pytest.mark.parametrize(
    "more", ["", "finetune.lora.rank=null precision=float64"], ids=["lora", "all_weights"]
)
def test_the_sst2_preset_clips_each_phrase_as_a_plain_loop_would(tmp_path, more):
    base = downloaded(E5)
    phrases = tiny.write_table(tmp_path / "phrases.csv", header=("who", "sentence", "label"))
    setup = prepare(
        load_config(f"+experiment=sst2_eps3 data.path={phrases} dp.clipping_norm=0.01 {more}")
    )
    assert 2.97 < setup.recipe.plan.planned().server.epsilon <= 3
    assert setup.recipe.network.fast_paths.buckets
    for (text, label), gradient in clipped_one_by_one(setup, setup.data.train[:5].read()):
        ids = base.tokenizer(text, return_tensors="pt").input_ids[0]
        wanted = plain_gradient(setup.recipe.network.module, {"input_ids": ids, "label": label})
        assert (gradient / 0.01 - wanted / wanted.norm()).norm() <= 1e-5


def test_t5_clips_each_pair_as_a_plain_loop_would_and_learns(run, tmp_path):
    base = downloaded(T5)
    pairs = tiny.write_table(tmp_path / "pairs.csv", tiny.speeches(40))
    settings = (
        f"model=huggingface model.pretrained={T5} model.dropout=false finetune.lora.rank=4 "
        f"data=file data.path={pairs} data.text=[line,mood] dp=dp_sgd dp.noise_multiplier=0.3 "
        "dp.clipping_norm=0.01 clients.count=1 rounds=1 train.steps=3 train.batch_size=16 "
        "train.optimizer=adam train.lr=0.005 server.lr=1 server.momentum=0"
    )
    # In float32 the plain loop's own gradient is up to 4e-5 from the true one.
    setup = prepare(load_config(f"{settings} precision=float64"))
    network = setup.recipe.network
    assert network.fast_paths.buckets
    before = evaluate(network, network.initial, setup.data.held_out, 8).scores["loss"]
    for pair, gradient in clipped_one_by_one(setup, setup.data.train[:4].read()):
        source, target = (base.tokenizer(text, return_tensors="pt").input_ids[0] for text in pair)
        wanted = plain_gradient(network.module, {"input_ids": source, "labels": target})
        assert (gradient / 0.01 - wanted / wanted.norm()).norm() <= 1e-5
    assert run(settings).loss < 0.95 * before


def test_the_example_ranks_a_planted_secret_first_only_without_noise(tmp_path, monkeypatch):
    path = Path(__file__).parents[3] / "examples/planted_secret.py"
    spec = importlib.util.spec_from_file_location("planted_secret", path)
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    monkeypatch.chdir(tmp_path)
    # One a round, as in the example. What a twelfth of all users write is no secret, and is learnt.
    monkeypatch.setattr(example, "KEEPERS", 6)
    words = [*tiny.WORDS, "Password", ":", *example.WORDS.split()]
    tiny.built("gpt2", "ForCausalLM", vocab_size=len(words) + 3).save_pretrained("base")
    tiny.tokenizer(words).save_pretrained("base")
    tiny.write_table(Path("plays.csv"), tiny.speeches(400, 400), ("role", "text", "mood"))
    small = "model.pretrained=base data.max_length=30 clients.per_round=60 finetune.lora.rank=null"
    table = example.main("plays.csv", *small.split(), "dp.secure_rng=false")
    assert table["rank"]["No DP"] == 1 < table["rank"]["ε = 8"]
