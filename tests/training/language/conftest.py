import pytest
from training.language import tiny


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("gpt2"), "gpt2", "ForCausalLM")


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """Without a head, as an encoder is published."""
    return tiny.saved(tmp_path_factory.mktemp("bert"), "bert", "")


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("t5"), "t5", "ForSeq2SeqLM")


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    return tiny.write_table(tmp_path_factory.mktemp("text") / "speeches.csv")


@pytest.fixture
def speaking(gpt2, table):
    """A language model with LoRA, and a client for each speaker."""
    return (
        f"model=huggingface model.pretrained={gpt2} finetune.lora.rank=2 data=file "
        f"data.path={table} data.text=line data.client=who partition=natural rounds=2"
    )


@pytest.fixture
def classifying(bert, table):
    return (
        f"model=huggingface model.pretrained={bert} finetune.lora.rank=2 data=file "
        f"data.path={table} data.text=line data.label=mood clients.count=2 clients.per_round=2 "
        "rounds=2"
    )
