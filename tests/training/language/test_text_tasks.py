"""Tagging, text to text, chats and completions, each beside what transformers itself computes."""

import copy
import json
import shutil
from itertools import cycle

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from training.language import tiny
from training.models.plain_loops import NOISELESS, ONE_CLIENT, both_ways, said

import fl_dp
from fl_dp.base.config.compose import load_config
from fl_dp.base.errors import InputError
from fl_dp.cli import export, predict
from fl_dp.data.datasets import labels_in
from fl_dp.experiments.audit.membership.candidates import choose_candidates
from fl_dp.experiments.preparation import prepare
from fl_dp.training.tasks.feeds import TokenFeed
from fl_dp.training.tasks.language import LanguageModel
from fl_dp.training.tasks.tagging import Tagging, spans

ROWS = list(tiny.speeches(60))
TAGS = ["O", "B-MOOD", "I-MOOD", "B-ROYAL", "I-ROYAL"]
CLASSES = f"data.classes=[{','.join(TAGS)}]"
UNTRAINED = f"{ONE_CLIENT} dp=none rounds=0 model=huggingface"
LEARNING = f"{ONE_CLIENT} dp=none train.optimizer=adam train.lr=0.005 train.epochs=20"
LEARNING += " train.batch_size=16 model=huggingface"


def ids(text):
    return tiny.tokenizer()(text).input_ids


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """One table for all tasks."""
    rows = [
        {"who": who, "line": line, "mood": mood, "words": line.split(), "tags": tiny.tags_of(line)}
        | {"messages": tiny.chat(line, mood)}
        for who, line, mood in ROWS
    ]
    return write_records(tmp_path_factory.mktemp("records") / "all.jsonl", rows)


@pytest.fixture
def tasks(bert, t5, gpt2, records):
    return {
        name: f"model=huggingface model.pretrained={base} data=file data.path={records} {columns}"
        for name, base, columns in [
            ("tagging", bert, f"task=tagging data.text=words data.label=tags {CLASSES}"),
            ("seq2seq", t5, "data.text=[line,mood]"),
            ("chats", gpt2, "data.text=messages"),
            ("completions", gpt2, "data.text=[line,mood]"),
            ("pairs", bert, "data.text=[who,line] data.label=mood data.classes=[bad,good]"),
        ]
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "division"),
    [
        ("tagging", "partition=iid"),
        ("completions", "partition=auto data.text=line"),
        ("pairs", "partition=dirichlet"),
    ],
)
def test_personal_models_that_equal_the_global_one_score_as_it_does(run, tasks, name, division):
    """A mean over clients by their rows would differ, and so would one of their perplexities."""
    settings = "dp=none rounds=1 clients.count=3 clients.per_round=all data.test_fraction=0.5"
    result = run(f"{tasks[name]} {settings} {division} personal.epochs=1 personal.lr=1e-12")
    assert result.personal_scores == pytest.approx(result.scores, rel=1e-4)


@pytest.mark.slow
def test_an_audit_pairs_each_held_out_text_with_a_member_of_its_class(tasks):
    setup = prepare(load_config(f"{tasks['pairs']} clients.count=3 data.test_fraction=0.4"))
    found = choose_candidates(setup, np.ones(3, bool), np.random.default_rng(0))
    labels = np.zeros(2 * found.pairs)
    labels[found.of_rows[found.rows]] = labels_in(found.pool[found.rows], "pool")
    members, others = labels.reshape(2, -1)
    assert found.pairs > 10 and (members == others).all()


# A tokeniser's rows


def token_rows(labels_of, lengths=(5,) * 6):
    """As a tokeniser gives them: lists, and not tensors."""
    return [
        {"input_ids": row.tolist(), "attention_mask": [1] * len(row), "labels": labels_of(n, row)}
        for n, row in enumerate(tiny.token_rows(lengths))
    ]


def assert_one_step(run, model, rows, way="update", **given):
    plain = copy.deepcopy(model).train()
    singles = ({key: torch.tensor([value]) for key, value in row.items()} for row in rows)
    (sum(plain(**single).loss for single in singles) / len(rows)).backward()
    settings = f"{ONE_CLIENT} {NOISELESS[way]} train.lr=0.1 train.batch_size={len(rows)}"
    result = run(settings, model=model, train_data=rows, test_data=rows, **given)
    for name, weight in plain.named_parameters():
        assert torch.allclose(result.state_dict[name], weight - 0.1 * weight.grad, atol=1e-5), name


def three_tags(n, row):
    return [-100, n % 3, 1, 2] + [-100] * (len(row) - 4)


@both_ways
def test_a_tagger_takes_the_step_of_its_own_loss(run, way):
    model = tiny.built("bert", "ForTokenClassification", num_labels=3)
    assert_one_step(run, model, token_rows(three_tags, (5, 4, 9, 5)), way)


@pytest.mark.slow_except("update")
@both_ways
def test_an_encoder_and_decoder_take_the_step_of_their_own_loss(run, way):
    rows = token_rows(lambda n, row: [3 + n, 7, 1], (5, 2, 9, 5))
    assert_one_step(run, tiny.built("t5", "ForSeq2SeqLM"), rows, way)


class OwnLoss(fl_dp.Task):
    def loss(self, model, batch):
        return model(**batch).loss


@pytest.mark.slow_except("lengths1-update")
@both_ways
@pytest.mark.parametrize("lengths", [(5, 5, 5, 5), (5, 4, 9, 5)])
def test_a_task_without_its_own_collate_takes_a_tokenisers_rows(run, lengths, way):
    model = tiny.built("bert", "ForTokenClassification", num_labels=3)
    assert_one_step(run, model, token_rows(three_tags, lengths), way, task=OwnLoss())


def test_the_default_collate_masks_its_padding_and_leaves_other_examples_as_torch_does():
    rows = [{"input_ids": [4, 5], "words": ["a", "b"]}, {"input_ids": [], "words": []}]
    batch = fl_dp.Task().collate(rows)
    assert batch["input_ids"].tolist() == [[4, 5], [0, 0]]
    assert batch["input_ids"].dtype == torch.int64
    assert batch["attention_mask"].tolist() == [[1, 1], [0, 0]]
    assert batch["words"] == [["a", "b"], []]
    assert fl_dp.Task().collate([tiny.tokenizer()("a day")] * 3).input_ids.shape == (3, 2)
    assert isinstance(fl_dp.Task().collate([{"x": [1, 2]}] * 3)["x"], list)


# Which tokens are scored


def scored_words(example, tokenizer=None, max_length=20):
    tokenizer = tokenizer or tiny.tokenizer(chat_template=tiny.TEMPLATE)
    one = LanguageModel(TokenFeed(tokenizer, max_length=max_length)).encoded(example)
    assert len(one.label) == len(one.inputs["input_ids"]) < max_length
    return tokenizer.decode(one.label[one.label >= 0])


@pytest.mark.parametrize(
    ("example", "scored"),
    [
        (("the king", "is good"), "is good [END]"),
        (("the king ", "is good [END]"), "is good [END]"),
        ({"prompt": "the king", "completion": "is good", "id": "7"}, "is good [END]"),
        (("the king " * 50, "is good"), "is good [END]"),
        (("the king " * 50, "a " * 50), " ".join("a" * 10)),
        (("the king", ""), "[END]"),
        (tiny.chat("day", "night"), "night [END]"),
        ({"messages": tiny.chat("good", "good", "a", "fair day")}, "good [END] fair day [END]"),
        ([{"role": "system", "content": "a"}, *tiny.chat("day " * 50, "night")], "night [END]"),
        ([*tiny.chat("a"), {"role": "assistant", "content": "bad", "weight": 0}], ""),
        ((tiny.chat("a", "bad", "day"), "night"), "night [END]"),
        (tiny.chat("day"), ""),
    ],
)
def test_only_answers_are_scored(example, scored):
    assert scored_words(example) == scored


def test_a_template_that_writes_the_last_turn_otherwise_has_all_answers_scored():
    thinks = "{% if loop.last and m.role == 'assistant' %}and {% endif %}{{ m.content }}"
    tokenizer = tiny.tokenizer(chat_template=tiny.TEMPLATE.replace("{{ m.content }}", thinks))
    assert scored_words(tiny.chat("a", "day", "a", "night"), tokenizer) == "day and night [END]"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
    ],
)
def test_a_template_that_is_missing_or_refuses_is_named(template, message):
    with pytest.raises(InputError, match=message):
        scored_words(tiny.chat("a", "day"), tiny.tokenizer(chat_template=template))


def test_a_words_tag_goes_on_its_first_token():
    task = Tagging(TokenFeed(tiny.tokenizer(), max_length=5), ("O", "X", "Y"))
    one = task.encoded((["king,queen", "", "is", "good", "cut"], ["X", "Y", 0, "Y", "X"]))
    assert one.inputs["input_ids"].tolist() == ids("king , queen is good")
    assert one.label.tolist() == [1, -100, -100, 0, 2]


@pytest.mark.parametrize(
    ("tags", "wanted"),
    [
        ("B-A I-A O I-A B-A I-B", {("A", 0, 1), ("A", 3, 3), ("A", 4, 4), ("B", 5, 5)}),
        ("B-A E-A I-A S-A S-A", {("A", 0, 1), ("A", 2, 2), ("A", 3, 3), ("A", 4, 4)}),
        ("O B I", {("", 1, 2)}),
    ],
)
def test_spans_are_those_of_conll(tags, wanted):
    assert spans(range(len(tags.split())), tags.split()) == wanted


@pytest.mark.parametrize("name", ["seq2seq", "chats", "completions"])
def test_the_held_out_loss_is_the_models_own_on_the_answers(run, tasks, t5, gpt2, tmp_path, name):
    row = {"line": "the king is", "mood": "fair", "messages": tiny.chat("the king is", "fair")}
    held_out = write_records(tmp_path / "test.jsonl", [row] * 2)
    result = run(f"{UNTRAINED} {tasks[name]} data.test_path={held_out}")
    if name == "seq2seq":
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(t5)
        tokens, labels = ids("the king is"), ids("fair")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
        prompt = ids("king the king is [END] fool" if name == "chats" else "the king is")
        tokens, labels = prompt + ids("fair [END]"), [-100] * len(prompt) + ids("fair [END]")
    loss = model(input_ids=torch.tensor([tokens]), labels=torch.tensor([labels])).loss
    assert result.loss == pytest.approx(loss.item(), rel=1e-5)


# Whole runs


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tagging", "seq2seq", "chats", "completions", "pairs"])
def test_each_task_learns_from_a_file_and_predicts(run, tasks, records, tmp_path, name):
    result = run(f"{LEARNING} {tasks[name]}")
    assert result.accuracy > 0.9
    assert "no effect" not in said(result)
    table = pd.read_json(records, lines=True)
    wanted = table.tags.map(" ".join) if name == "tagging" else table.mood
    assert not predict.main([str(result.folder), str(records), "--output", f"{tmp_path}/out.csv"])
    found = pd.read_csv(tmp_path / "out.csv").prediction
    # This tokeniser ends no target, so T5 never stops.
    assert ((found.str.split().str[0] if name == "seq2seq" else found) == wanted).mean() > 0.9
    assert fl_dp.predict(result.folder, table[:5]).prediction.tolist() == found[:5].tolist()
    column = {"tagging": "words", "chats": "messages"}.get(name, "line")
    listed = [*zip(table.who, table.line, strict=True)] if name == "pairs" else [*table[column]]
    # Alone, the shortest has no padding.
    row = table.line.str.len().argmin()
    assert fl_dp.predict(result.folder, [listed[row]]).prediction[0] == found[row]


MECHANISMS = [
    "dp=dp_sgd",
    "dp=dp_sgd dp.trust=central data.person=who",
    "dp=dp_sgd dp.trust=distributed",
    "dp=update_gaussian dp.trust=central data.client=who partition=natural",
    "dp=update_laplace dp.laplace_scale=1",
    "dp=post_training_gaussian",
    "dp=post_training_laplace dp.laplace_scale=1",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mechanism", "name"), [*zip(MECHANISMS, cycle(["seq2seq", "chats", "tagging"]))]
)
def test_an_adapter_trains_under_every_mechanism(run, tasks, name, mechanism):
    clients = "" if "data.client" in mechanism else "clients.count=3 clients.per_round=3"
    result = run(f"{tasks[name]} {mechanism} {clients} rounds=1 finetune.lora.rank=2")
    assert result.status == "finished"
    assert "slower" not in said(result)
    assert any("lora_B" in key and tensor.any() for key, tensor in result.state_dict.items())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "auto", "options"),
    [("tagging", "TokenClassification", {"num_labels": 5}), ("seq2seq", "Seq2SeqLM", {})],
)
def test_a_run_resumes_exactly_and_peft_loads_its_adapter(run, tasks, name, auto, options):
    import peft

    settings = f"{tasks[name]} dp=dp_sgd dp.noise_multiplier=1 clients.count=1 finetune.lora.rank=2"
    whole, half = run(f"{settings} rounds=2"), run(f"{settings} rounds=1")
    resumed = fl_dp.run(f"resume={half.folder} rounds=2")
    torch.testing.assert_close(resumed.state_dict, whole.state_dict, rtol=0, atol=0)
    loader = getattr(peft, f"AutoPeftModelFor{auto}")
    loaded = loader.from_pretrained(whole.folder / "adapter", **options).state_dict()
    assert all(torch.equal(loaded[key], tensor) for key, tensor in whole.state_dict.items())


@pytest.mark.slow
def test_tags_that_are_found_in_the_data_bar_an_export(run, tasks, bert, tmp_path):
    private = "dp=dp_sgd dp.secure_rng=true clients.count=1 rounds=1 finetune.lora.rank=2"
    assert not export.main([str(run(f"{tasks['tagging']} {private}").folder), f"{tmp_path}/out"])
    assert (
        len(fl_dp.predict(tmp_path / "out", ["a day"], model=str(bert)).prediction[0].split()) == 2
    )
    own = f"model=huggingface model.pretrained={bert} task=tagging {private}"
    for found in (
        run(f"{tasks['tagging']} {private} data.classes=null"),
        run(own, train_data=[(line, tiny.tags_of(line)) for _, line, _ in ROWS]),
        run(own, train_data=token_rows(three_tags, [5] * 20)),
    ):
        with pytest.raises(InputError, match=r"(set of labels|number of classes) from the data"):
            export.main([str(found.folder), f"{tmp_path}/barred"])


@pytest.mark.slow
def test_a_trained_tagger_keeps_its_own_tags_and_tags_every_word(run, records, tmp_path):
    model = tiny.built("bert", "ForTokenClassification", num_labels=5).eval()
    model.config.id2label = dict(enumerate(TAGS))
    model.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    rows = [{"tokens": line.split(), "ner_tags": tiny.tags_of(line)} for _, line, _ in ROWS[:9]]
    settings = f"{UNTRAINED} model.pretrained={tmp_path}/base task=tagging"
    result = run(settings, train_data=rows, test_data=rows)
    assert "labels" not in " ".join(result.caveats)
    assert [entry["label"] for entry in result.per_class] == TAGS
    logits = [model(torch.tensor([ids(" ".join(row["tokens"]))])).logits[0] for row in rows]
    true = [[*map(TAGS.index, row["ner_tags"])] for row in rows]
    loss = cross_entropy(torch.cat(logits), torch.tensor([tag for row in true for tag in row]))
    assert result.loss == pytest.approx(loss.item(), rel=1e-5)
    guessed = [each.argmax(1).tolist() for each in logits]
    one, other = (
        {(n, *span) for n, row in enumerate(side) for span in spans(row, TAGS)}
        for side in (guessed, true)
    )
    assert result.scores["f1"] == pytest.approx(2 * len(one & other) / (len(one) + len(other)))
    found = fl_dp.predict(result.folder, [*rows, ["king", "", "a,a"], "day " * 100, ""]).prediction
    assert found[:9].tolist() == [" ".join(TAGS[tag] for tag in row) for row in guessed]
    assert [len(tags.split()) for tags in found[9:]] == [3, 100, 0]
    assert found[9].split()[1] == "_"


def test_data_label_chooses_among_several_kinds_of_tags(run, bert):
    rows = [{"tokens": ["a", "day"], "ner_tags": ["O", "X"], "pos": ["DET", "NOUN"]}] * 4
    settings = f"{UNTRAINED} model.pretrained={bert} task=tagging data.label=pos"
    result = run(settings, train_data=rows, test_data=rows)
    assert [entry["label"] for entry in result.per_class] == ["DET", "NOUN"]
    assert "data.label" not in said(result)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (("a day", "good"), "label is text.*task=language_model"),
        ([{"role": "human", "content": "a"}, {"role": "gpt", "content": "a"}], "role is assistant"),
    ],
)
def test_examples_that_would_teach_nothing_are_named(run, gpt2, example, message):
    with pytest.raises(InputError, match=message):
        run(f"{UNTRAINED} model.pretrained={gpt2}", train_data=[example] * 4, test_data=[example])


@pytest.mark.slow_except("dp=none-gpt")
@pytest.mark.parametrize("role", ["gpt", "user"])
@pytest.mark.parametrize("mechanism", ["dp=none", "dp=dp_sgd"])
def test_training_chats_without_answers_fail_beside_a_sound_test_set(run, gpt2, mechanism, role):
    chats = [[*tiny.chat("a"), {"role": role, "content": "day"}]] * 4
    settings = f"{ONE_CLIENT} {mechanism} model=huggingface model.pretrained={gpt2}"
    with pytest.raises(InputError, match="role is assistant"):
        run(settings, train_data=chats, test_data=[tiny.chat("a", "day")] * 4)


@pytest.mark.parametrize("role", ["gpt", "model", "bot", "Assistant"])
def test_an_answer_under_another_role_is_named(role):
    other = {"role": role, "content": "day"}
    with pytest.raises(InputError, match=f"has the role '{role}'"):
        scored_words([*tiny.chat("a"), other])
    assert scored_words([other, *tiny.chat("a", "night")]) == "night [END]"


@pytest.mark.slow_except("words")
@pytest.mark.parametrize("form", ["words", "ids"])
def test_an_empty_first_sentence_has_no_say_in_how_the_others_are_fed(run, bert, form):
    words = form == "words"
    rows = [(["a", "day"] if words else [4, 5], [0, 1])] * 20
    settings = f"{ONE_CLIENT} dp=dp_sgd rounds=1 task=tagging data.classes=[O,X]"
    settings += f" model=huggingface model.pretrained={bert}" * words
    model = None if words else Tagger()
    result = run(settings, model=model, train_data=rows, test_data=[([], []), *rows[:4]])
    assert [entry["examples"] for entry in result.per_class] == [4, 4]


class Tagger(nn.Module):
    def __init__(self, classes_second=False):
        super().__init__()
        self.table, self.classes_second = nn.Embedding(tiny.VOCABULARY, 2), classes_second

    def forward(self, tokens):
        return self.table(tokens).mT if self.classes_second else self.table(tokens)


@pytest.mark.slow
def test_any_module_can_be_the_tagger(run):
    rows = [(row, row % 2) for row in tiny.token_rows([3, 5, 8] * 20)]
    settings = f"{ONE_CLIENT} task=tagging dp=dp_sgd dp.noise_multiplier=0.1 train.epochs=10"
    result = run(f"{settings} train.lr=10", model=Tagger(), train_data=rows)
    assert result.accuracy > 0.9
    assert fl_dp.predict(result.folder, [[3, 4]], model=Tagger()).prediction[0] == "1 0"
    with pytest.raises(InputError, match="by example, position and tag"):
        run(settings, model=Tagger(classes_second=True), train_data=rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "head", "data"),
    [
        ("seq2seq", "t5 ForSeq2SeqLM", [([3, 4, 5], [6, 2])] * 8),
        ("tagging", "bert ForTokenClassification", [([3, 4, 5], [0, 1, 0])] * 8),
    ],
)
def test_a_flower_client_trains_each_task(task, head, data):
    model = tiny.built(*head.split(), lora=True)
    settings = f"task={task} dp=dp_sgd dp.noise_multiplier=0 train.batch_size=8"
    client = fl_dp.PrivateClient.from_overrides(settings, model=model, data=data)
    before = client.get_parameters({})
    after = client.fit(before, {"round": 1})[0]
    assert any((one != other).any() for one, other in zip(before, after, strict=True))


@pytest.mark.slow_except(every=4)
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("seq2seq", "data.text=[line,mood,who]", "two different names"),
        ("seq2seq", "task=seq2seq data.text=line", "needs two columns"),
        ("seq2seq", "data.text=[messages,mood]", "is no plain text"),
        ("seq2seq", "task=seq2seq model.pretrained={gpt2}", "needs an encoder and a decoder"),
        ("seq2seq", "data.text=line", "turns one text into another"),
        ("chats", "data.text=words", "neither text nor a chat"),
        ("chats", "model.pretrained={plain}", "has no chat template"),
        ("tagging", "task=auto", "set task=tagging"),
        ("tagging", "data.text=line task=auto", "set task=tagging"),
        ("tagging", "data.text=who", "tags for 1 words"),
        ("tagging", "data.classes=[O,B-MOOD]", "row 1.*is not among 'O', 'B-MOOD'"),
        ("tagging", "data.label=null", "needs data.label"),
        ("tagging", "model=linear", "takes numbers"),
        ("tagging", "evaluate.epsilon=1 dp=dp_sgd", "one outcome of each example"),
    ],
)
def test_bad_input_is_named(run, tasks, gpt2, tmp_path, name, change, message):
    plain = shutil.copytree(gpt2, tmp_path / "plain", ignore=shutil.ignore_patterns("*.jinja"))
    settings = tasks[name].split(maxsplit=2)[2] if "model=" in change else tasks[name]
    with pytest.raises(InputError, match=message):
        run(f"{settings} clients.count=1 {change.format(gpt2=gpt2, plain=plain)}")
