"""Transformers that are built from a config, so that no test waits for a download."""

import csv
import random
from functools import cache

import torch

WORDS = [
    "the",
    "a",
    "king",
    "queen",
    "fool",
    "good",
    "bad",
    "fair",
    "foul",
    "is",
    "was",
    "loves",
    "hates",
    "night",
    "day",
    "and",
    ",",
    ".",
]
SPECIAL = ["[PAD]", "[UNK]", "[END]"]
VOCABULARY, POSITIONS = len(WORDS) + len(SPECIAL), 38
_TEXT_TO_TEXT = {
    "t5": {"d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0},
    "bart": {"max_position_embeddings": POSITIONS, "dropout": 0.0, "forced_eos_token_id": None}
    | {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    },
}
# The king asks, and the fool answers.
TEMPLATE = (
    "{% for m in messages %}{{ 'fool' if m.role == 'assistant' else 'king' }} {{ m.content }} "
    "[END] {% endfor %}{% if add_generation_prompt %}fool {% endif %}"
)


@cache
def settings(kind, width=32, **changes):
    import transformers

    if kind in _TEXT_TO_TEXT:
        ends = {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 2}
        own = _TEXT_TO_TEXT[kind] | {"vocab_size": VOCABULARY, "d_model": width} | ends
        return transformers.AutoConfig.for_model(kind, **own | changes)
    shared = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": POSITIONS,
        "bos_token_id": 2,
        "eos_token_id": 2,
    }
    own = {
        "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        "bert": {
            "intermediate_size": 2 * width,
            "hidden_dropout_prob": 0.0,
            "attention_probs_dropout_prob": 0.0,
        },
        "llama": {"intermediate_size": 2 * width, "tie_word_embeddings": True, "pad_token_id": 0},
        "opt": {"ffn_dim": width, "word_embed_proj_dim": width},
        "roberta": {"intermediate_size": width},
        "big_bird": {"intermediate_size": width, "block_size": 2, "num_random_blocks": 1},
        "mixtral": {"intermediate_size": width, "num_key_value_heads": 2, "num_local_experts": 3},
    }[kind]
    return transformers.AutoConfig.for_model(kind, **shared | own | changes)


def built(kind, head, lora=False, **changes):
    """With weights large enough that no layer's gradient is lost beside the others'."""
    import copy

    import peft
    import transformers

    with torch.random.fork_rng():
        torch.manual_seed(0)
        auto = getattr(transformers, f"AutoModel{head}")
        model = auto.from_config(copy.deepcopy(settings(kind, initializer_range=0.1, **changes)))
        if not lora:
            return model
        tasks = {"ForSeq2SeqLM": "SEQ_2_SEQ_LM", "ForTokenClassification": "TOKEN_CLS"}
        task = "CAUSAL_LM" if head == "ForCausalLM" else tasks.get(head, "SEQ_CLS")
        options = {"init_lora_weights": False, "fan_in_fan_out": kind == "gpt2"}
        options |= {"target_modules": ["q_proj", "v_proj"]} if kind == "mixtral" else {}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type=task, **options))


def tokenizer(words=WORDS, **options):
    import tokenizers
    import transformers

    known = {word: number for number, word in enumerate([*SPECIAL, *words])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(known, "[UNK]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, unk_token="[UNK]", eos_token="[END]", **options
    )


def saved(folder, kind, head, **changes):
    built(kind, head, **changes).save_pretrained(folder)
    tokenizer(chat_template=TEMPLATE).save_pretrained(folder)
    return folder


def saved_vit(folder):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=8, intermediate_size=16, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.ViTForImageClassification(config).save_pretrained(folder)
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=0.3)
    processor.save_pretrained(folder)
    return folder


def speeches(count=120, speakers=20):
    """(speaker, text, mood), in which the mood shows and the words follow a pattern."""
    chance = random.Random(0)
    for row in range(count):
        mood, words = chance.choice(["good", "bad"]), []
        for _ in range(chance.randint(1, 4)):
            words += ["the", chance.choice(["king", "queen", "fool"]), "is", mood, ","]
        yield f"speaker{row % speakers}", " ".join(words[:-1]), mood


def tags_of(text):
    known = {
        "king": "B-ROYAL",
        "queen": "B-ROYAL",
        "is": "B-MOOD",
        "good": "I-MOOD",
        "bad": "I-MOOD",
    }
    return [known.get(word, "O") for word in text.split()]


def chat(*turns):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]


def write_table(path, rows=None, header=("who", "line", "mood"), **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *(speeches() if rows is None else rows)])
    return path


def token_rows(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, VOCABULARY, (length,), generator=generator) for length in lengths]
