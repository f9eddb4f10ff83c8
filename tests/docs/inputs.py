"""Made-up stand-ins for the files and nodes that a page expects its reader to have."""

import copy
import itertools
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
import yaml
from docs.manual import ROOT
from experiments.studies.cohorts import cohort
from flwr.app import Context, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from PIL import Image

HEART_SITES = [f"processed.{site}" for site in ("cleveland", "hungarian", "switzerland", "va")]


def patients(seed=0, rows=60):
    chance = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": chance.integers(20, 80, rows),
            "sex": chance.choice(["F", "M"], rows),
            "ward": chance.integers(1, 4, rows),
            "outcome": chance.integers(0, 5, rows),
        }
    )


def hospitals():
    Path("hospitals").mkdir()
    for seed, name in enumerate(["north", "south", "west"]):
        patients(seed, 2500).to_csv(f"hospitals/{name}.csv", index=False)


def visits():
    patients(rows=3000).assign(patient=np.arange(3000) // 3).to_csv("visits.csv", index=False)


def flchain(folder):
    """With the columns of the published table."""
    rows = cohort(7000).rename(columns={"dose": "kappa", "died": "death", "arm": "chapter"})
    rows = rows.assign(sex=np.resize([*"FMM"], len(rows)), death=1 * (rows.death == "yes"))
    rows["lambda"], rows["age"] = np.resize([1, 2, 1.5, 3, 0.5], len(rows)), rows.age + 15
    rows.drop(columns=["seen", "cost"]).to_csv(folder / "flchain.csv", index=False)


def heart_table(seed=0):
    """With the columns and codes of the published files."""
    shutil.copy(ROOT / "examples" / "heart.yaml", ".")
    chance = np.random.default_rng(seed)

    def column(kind):
        if kind == "ignore":
            return chance.choice(["?", "1"], 80)
        ((form, values),) = kind.items()
        if form == "range":
            return chance.uniform(*values, 80).round(1)
        return chance.choice(np.hstack(list(values.values())), 80)

    columns = yaml.safe_load(Path("heart.yaml").read_text())["columns"]
    return pd.DataFrame({name: column(kind) for name, kind in columns.items()})


def heart():
    Path("heart").mkdir()
    for seed, site in enumerate(HEART_SITES):
        heart_table(seed).to_csv(f"heart/{site}.data", header=False, index=False)


def files_of_each_kind():
    """With enough clients to prepare them privately."""
    table, chance = patients(rows=500), np.random.default_rng(0)
    visits = table.assign(diagnosis=table.outcome % 2, patient=table.index % 100)
    visits.to_csv("visits.csv", index=False)
    table.assign(price=chance.uniform(1e5, 1e6, len(table))).to_csv("houses.csv", index=False)
    symptoms = {name: chance.integers(0, 2, len(table)) for name in ("cough", "fever", "rash")}
    table.assign(**symptoms).to_csv("symptoms.csv", index=False)
    for number, label in zip(range(500), itertools.cycle(["benign", "malignant"])):
        Path("scans", label).mkdir(parents=True, exist_ok=True)
        pixels = chance.integers(0, 256, (40, 40), dtype=np.uint8)
        Image.fromarray(pixels).save(f"scans/{label}/{number}.png")


def texts_and_models():
    """Tiny models lie in folders with the presets' names, so that nothing is downloaded."""
    import tokenizers
    import transformers

    words = ["[PAD]", "[UNK]", "Good", "Bad", "morrow", "Farewell", "."]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, unk_token="[UNK]", pad_token="[PAD]"
    )
    sizes = {"vocab_size": len(words), "hidden_size": 16, "num_attention_heads": 2}
    gpt2 = transformers.GPT2Config(num_hidden_layers=1, bos_token_id=0, eos_token_id=0, **sizes)
    bert = transformers.BertConfig(num_hidden_layers=12, intermediate_size=16, **sizes)
    t5 = transformers.T5Config(d_kv=8, d_ff=16, num_layers=1, decoder_start_token_id=0, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        models = {
            "google-t5/t5-small": transformers.T5ForConditionalGeneration(t5),
            "distilbert/distilgpt2": transformers.GPT2LMHeadModel(gpt2),
            "intfloat/e5-small-v2": transformers.BertModel(bert),
        }
    for folder, model in models.items():
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    texts = ["Good morrow.", "Bad morrow. Farewell."] * 125
    pd.DataFrame({"user": range(250), "message": texts}).to_csv("chats.csv", index=False)
    phrases = pd.DataFrame({"sentence": texts, "label": [1, 0] * 125})
    phrases[:40].to_csv("train.tsv", sep="\t", index=False)
    phrases[40:60].to_csv("dev.tsv", sep="\t", index=False)
    speech = {"plain": "Good morrow", "text": texts[0], "words": ["Good", "."], "tags": "B-PER O"}
    pd.DataFrame([speech] * 40).to_json("speeches.jsonl", orient="records", lines=True)


class Nodes:
    """A Flower grid that hands each message straight to a `ClientApp`."""

    run = SimpleNamespace(run_id=1)

    def __init__(self, app, count, monkeypatch):
        # Flower stamps each new message with these.
        for name in ("run_id", "node_id", "task_id"):
            monkeypatch.setattr(TaskIdentity, f"_{name}", 1)
        self.app, self.numbers = app, itertools.count()
        self.contexts = {
            100 + part: Context(1, 100 + part, {"partition-id": part}, RecordDict(), {})
            for part in range(count)
        }

    def serve(self, server_app):
        server_app(self, Context(1, 1, {}, RecordDict(), {}))

    def get_node_ids(self):
        return list(self.contexts)

    def send_and_receive(self, messages, timeout=None):
        return [self.answer(message) for message in messages]

    def answer(self, message):
        message.metadata.__dict__["_message_id"] = str(next(self.numbers))
        return self.app(copy.deepcopy(message), self.contexts[message.metadata.dst_node_id])
