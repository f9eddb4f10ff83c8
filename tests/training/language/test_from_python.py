"""Models and examples that the user made, in Python."""

import datasets
import peft
import pytest
import torch
import transformers
from torch import nn
from training.language import tiny

import fl_dp
from fl_dp.base.errors import InputError
from fl_dp.training.layout import arrays_of

LEARNING = "dp=none train.optimizer=adam train.lr=0.02 server.lr=1 server.momentum=0 rounds=3"
ROWS = list(tiny.speeches())
TEXTS = [text for _, text, _ in ROWS]
TOKENS = [tiny.tokenizer()(text).input_ids for text in TEXTS]


def by_user(examples):
    return {f"user{user}": examples[user::10] for user in range(10)}


@pytest.mark.slow_except("dp=dp_sgd *")
@pytest.mark.parametrize("privacy", [LEARNING, "dp=dp_sgd rounds=2"])
def test_a_model_wrapped_with_peft_trains_and_gets_an_adapter(run, gpt2, privacy):
    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(gpt2)

    model = peft.get_peft_model(base(), peft.LoraConfig(r=2, fan_in_fan_out=True))
    result = run(privacy, model=model, train_data=by_user(TEXTS), test_data=TEXTS[:1])
    assert result.state_dict.keys() == model.state_dict().keys()
    changed = [n for n, t in model.state_dict().items() if not torch.equal(t, result.state_dict[n])]
    assert changed
    assert all("lora_" in name for name in changed)
    loaded, ids = peft.PeftModel.from_pretrained(base(), result.folder / "adapter"), TOKENS[:1]
    loss = loaded(input_ids=torch.tensor(ids), labels=torch.tensor(ids)).loss.item()
    assert result.loss == pytest.approx(loss, abs=1e-5)
    predicted = fl_dp.predict(result.folder, TEXTS[:1], model=model)
    assert predicted.perplexity[0] == pytest.approx(result.scores["perplexity"], rel=1e-5)


@pytest.mark.slow
def test_gradient_checkpointing_changes_nothing(run):
    model = tiny.built("gpt2", "ForCausalLM")
    plain = run(LEARNING, model=model, train_data=by_user(TOKENS))
    model.gradient_checkpointing_enable()
    checkpointed = run(LEARNING, model=model, train_data=by_user(TOKENS))
    torch.testing.assert_close(checkpointed.state_dict, plain.state_dict)


@pytest.mark.slow
def test_no_adapter_is_written_that_would_lack_what_was_trained(run):
    model = tiny.built("gpt2", "ForCausalLM", lora=True)
    model.get_base_model().transformer.ln_f.requires_grad_(True)
    result = run("rounds=1", model=model, train_data=by_user(TOKENS))
    assert not (result.folder / "adapter").exists()
    assert any("outside the adapter" in warning for warning in result.warnings)


@pytest.mark.slow
def test_every_form_of_an_example_gives_the_same_run(run, gpt2):
    def padded(ids, left=0):
        mask = [0] * left + [1] * len(ids) + [0] * (25 - left - len(ids))
        ids = [0] * left + ids + [0] * (25 - left - len(ids))
        return {"input_ids": ids, "attention_mask": mask, "labels": ids}

    forms = [
        TEXTS,
        [{"id": row, "text": text} for row, text in enumerate(TEXTS)],
        datasets.Dataset.from_dict({"words": TEXTS}),
        TOKENS,
        [*map(torch.tensor, TOKENS)],
        [*map(padded, TOKENS)],
        [padded(ids, left=2) for ids in TOKENS],
    ]
    settings = f"model=huggingface model.pretrained={gpt2} {LEARNING} rounds=1 clients.count=4"
    with pytest.raises(InputError, match="may be its tokens or its targets"):
        run(settings, train_data=forms[-1])
    settings += " task=language_model"
    assert len({run(settings, train_data=examples).loss for examples in forms}) == 1


def test_labels_choose_which_tokens_are_scored(run):
    model, ids = tiny.built("gpt2", "ForCausalLM"), torch.tensor([[3, 4, 5, 6, 7]])
    labels = torch.tensor([[-100, -100, -100, 6, 7]])
    examples = [{"input_ids": ids[0], "labels": labels[0]}] * 4
    result = run("rounds=0", model=model, train_data=examples, test_data=examples)
    assert result.loss == pytest.approx(model(input_ids=ids, labels=labels).loss.item())


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "regression", "multilabel"])
def test_texts_with_labels_get_the_head_that_their_task_needs(run, bert, task):
    def label(good):
        return {"classification": int(good), "regression": 2.0 * good}.get(
            task, [good, 1 - good, 0]
        )

    pairs = [(text, label(float(mood == "good"))) for _, text, mood in ROWS]
    settings = f"model=huggingface model.pretrained={bert} task={task} clients.count=1 rounds=0"
    private = "dp=dp_sgd dp.noise_multiplier=0.1 train.optimizer=adam train.lr=0.001 rounds=10"
    private += " server.lr=1 server.momentum=0"
    given = {"train_data": pairs, "test_data": pairs}
    before, after = (run(f"{settings} {more}", **given) for more in ("", private))
    assert after.loss < 0.9 * before.loss
    assert not any("slower" in warning for warning in after.warnings)
    assert len(fl_dp.predict(after.folder, TEXTS[:3])) == 3


@pytest.mark.slow
def test_token_types_reach_the_model(run):
    model = tiny.built("bert", "ForSequenceClassification").eval()
    inputs = {"input_ids": [3, 4, 5], "token_type_ids": [0, 1, 1]}
    examples = [inputs | {"label": 1}] * 4
    result = run("rounds=0 dp=dp_sgd", model=model, train_data=examples, test_data=examples)
    batch = {name: torch.tensor([values]) for name, values in inputs.items()}
    assert result.loss == pytest.approx(model(**batch, labels=torch.tensor([1])).loss.item())


@pytest.mark.slow
def test_the_config_adds_lora_to_a_given_model_and_leaves_that_as_it_was(run):
    model = tiny.built("gpt2", "ForCausalLM")
    names = list(model.state_dict())
    result = run("rounds=1 finetune.lora.rank=2", model=model, train_data=by_user(TOKENS))
    assert list(model.state_dict()) == names
    assert (result.folder / "adapter" / "adapter_config.json").exists()


class Recurrent(nn.Module):
    def __init__(self, both_ways=False):
        super().__init__()
        self.table = nn.Embedding(tiny.VOCABULARY, 8)
        self.lstm = nn.LSTM(8, 16, batch_first=True, bidirectional=both_ways)
        self.head = nn.Linear(16 * (1 + both_ways), tiny.VOCABULARY)

    def forward(self, tokens):
        return self.head(self.lstm(self.table(tokens))[0])


@pytest.mark.slow_except("dp=none *")
@pytest.mark.parametrize("privacy", [LEARNING, "dp=dp_sgd dp.noise_multiplier=0.1 rounds=8"])
def test_any_module_can_be_the_language_model(run, privacy):
    torch.manual_seed(0)
    data = {"train_data": by_user(TOKENS), "test_data": TOKENS[:9]}
    result = run(f"task=language_model {privacy} train.batch_size=4", model=Recurrent(), **data)
    assert result.scores["perplexity"] < 0.7 * tiny.VOCABULARY
    with pytest.raises(InputError, match="needs a causal model"):
        run("task=language_model", model=Recurrent(both_ways=True), **data)


@pytest.mark.slow
def test_a_task_of_the_users_own_gets_the_text_as_it_is(run, speaking):
    class Own(fl_dp.Task):
        def collate(self, examples):
            tokenizer = tiny.tokenizer()
            return [tokenizer(text, return_tensors="pt").input_ids for text in examples]

        def loss(self, model, batch):
            return sum(model(input_ids=ids, labels=ids).loss for ids in batch) / len(batch)

    assert (
        run(f"{speaking} {LEARNING}", task=Own()).loss
        < run(f"{speaking} rounds=0", task=Own()).loss
    )


@pytest.mark.slow
def test_whole_users_can_be_held_out(run):
    model, users = tiny.built("gpt2", "ForCausalLM"), by_user(TOKENS)
    result = run("data.split=clients dp=dp_sgd rounds=1", model=model, train_data=users)
    trained = set(result.per_client)
    unseen = [ids for user in users if user not in trained for ids in users[user]]
    assert len(trained) == 8
    again = run(
        "dp=dp_sgd rounds=1",
        model=model,
        train_data={u: users[u] for u in users if u in trained},
        test_data=unseen,
    )
    assert again.scores == result.scores


@pytest.mark.slow
def test_a_flower_client_trains_a_language_model():
    model = tiny.built("gpt2", "ForCausalLM", lora=True)
    overrides = "task=language_model dp=dp_sgd"
    client = fl_dp.PrivateClient.from_overrides(overrides, model=model, data=TOKENS)
    before = arrays_of(model)
    after, _, _ = client.fit(before, {"round": 1})
    changed = [(one != other).any() for one, other in zip(before, after, strict=True)]
    assert changed == ["lora_" in name for name in model.state_dict()]
    with pytest.raises(InputError, match="wrap the model with peft"):
        fl_dp.PrivateClient.from_overrides("finetune.lora.rank=2", model=nn.Linear(1, 2), data=[])
