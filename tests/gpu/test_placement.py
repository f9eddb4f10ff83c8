"""Every engine and built-in task gives on a GPU what it gives on the CPU."""

import pytest
import torch
from gpu.pretend_gpu import pretended_gpu
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset
from training.language import tiny

import fl_dp
from fl_dp.base.machine import strict_float32
from fl_dp.training import dp_sgd

SMALL = "rounds=2 clients.count=2 clients.per_round=2 train.batch_size=4 train.lr=0.05"
FAINT = "dp.noise_multiplier=1e-6"
WAYS = [f"{FAINT} engine={engine}" for engine in ("inprocess", "batched", "auto")]
WAYS += [f"{FAINT} dp=dp_sgd train.batch_size=8"]
LABELS = {
    "classification": lambda x: (x[:, 0] > 0).long(),
    "multilabel": lambda x: (x[:, :2] > 0).float(),
    "regression": lambda x: x[:, :2].clone(),
}


def examples(task="classification", shape=(4,)):
    x = torch.randn(16, *shape)
    rows = TensorDataset(x, LABELS[task](x.flatten(1)))
    return {"train_data": rows, "test_data": rows}


@pytest.fixture
def as_on_cpu(run, on_gpu):
    def compared(overrides, strays=False, **given):
        found = on_gpu(f"{SMALL} {overrides}", strays=strays, **given)
        wanted = run(f"{SMALL} {overrides} device=cpu", **given)
        assert found.device.startswith("cuda") and found.status == "finished"
        torch.testing.assert_close(found.state_dict, wanted.state_dict, rtol=1e-3, atol=1e-4)
        assert found.scores == pytest.approx(wanted.scores, rel=1e-3)
        assert found.privacy == wanted.privacy
        return found

    return compared


@pytest.mark.slow_except("classification-*inprocess", "regression-*batched", "multilabel-*dp_sgd*")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("task", LABELS)
def test_each_task_on_each_engine(as_on_cpu, way, task):
    as_on_cpu(f"{way} task={task}", **examples(task))


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_convolutions(as_on_cpu, way):
    as_on_cpu(f"{way} model=cnn rounds=1", **examples(shape=(1, 16, 16)))


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("head", ["ForCausalLM", "ForSequenceClassification"])
def test_a_transformer_with_an_adapter(as_on_cpu, way, head):
    rows = [{"input_ids": ids} for ids in tiny.token_rows([3, 5, 6, 9] * 2)]
    rows = rows if head == "ForCausalLM" else [r | {"label": n % 2} for n, r in enumerate(rows)]
    one_step = "" if "dp_sgd" in way else "train.max_examples=4"
    model = tiny.built("gpt2", head, lora=True, num_hidden_layers=1)
    as_on_cpu(f"{way} {one_step} rounds=1", model=model, train_data=rows, test_data=rows)


@pytest.mark.slow_except(every=5)
@pytest.mark.parametrize(
    "settings",
    [
        "dp=none train.optimizer=adam train.proximal_mu=0.1",
        f"{FAINT} algorithm=scaffold",
        f"{FAINT} algorithm=median",
        f"{FAINT} dp.trust=central dp.adaptive.enabled=true dp.adaptive.count_std=1",
        f"{FAINT} dp.trust=central clients.sampling=cyclic dp.bands=2 clients.per_round=1",
        f"{FAINT} dp.trust=distributed server.optimizer=adam server.lr=0.01 server.averaging=0.5",
        "dp=update_laplace dp.laplace_scale=1e-7 dp.clip_scope=per_layer",
    ],
)
def test_mechanisms_and_algorithms(as_on_cpu, settings):
    as_on_cpu(f"model=linear {settings}", **examples())


@pytest.mark.slow
def test_buffers_and_rows_for_padding(as_on_cpu):
    model = nn.Sequential(nn.Embedding(9, 3, 0), nn.Flatten(), nn.BatchNorm1d(12), nn.Linear(12, 2))
    rows = TensorDataset(torch.randint(9, (16, 4)), torch.arange(16) % 2)
    as_on_cpu(f"{FAINT} dp.clipping_norm=0.05", model=model, train_data=rows, test_data=rows)


@pytest.mark.parametrize("engine", ["inprocess", "batched"])
def test_the_planned_noise_is_added(on_gpu, engine):
    model = nn.Sequential(nn.Linear(4, 4000), nn.Linear(4000, 2))
    settings = f"{SMALL} engine={engine} rounds=1 train.lr=0 server.lr=1 dp.noise_multiplier=0.5"
    noise = on_gpu(settings, model=model, **examples()).state_dict["0.weight"] - model[0].weight
    assert noise.std().item() == pytest.approx(0.5 / 2**0.5, rel=0.03)


def test_the_engine_for_cores_refuses_a_gpu(on_gpu):
    with pytest.raises(ValueError, match="engine=parallel is for a CPU"):
        on_gpu("engine=parallel", **examples())


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cells, self.head = kind(4, 3, batch_first=True), nn.Linear(3, 2)

    def forward(self, inputs):
        return self.head(self.cells(inputs)[0][:, -1])


@pytest.mark.slow
@pytest.mark.parametrize("way", [*WAYS[:2], WAYS[-1]])
@pytest.mark.parametrize(("kind", "loss"), [(nn.LSTM, None), (nn.GRU, cross_entropy)])
def test_a_recurrent_model(as_on_cpu, monkeypatch, way, kind, loss):
    """cuDNN has no backward pass for one in eval mode, and a stack has no memory to give it."""
    monkeypatch.delattr(dp_sgd, "_looped")
    as_on_cpu(way, model=Recurrent(kind), loss=loss, **examples(shape=(3, 4)))


WEIGHTS = torch.tensor([1.0, 3.0])


class Weighted(fl_dp.Task):
    def __init__(self):
        self.criterion, self.centre = nn.CrossEntropyLoss(WEIGHTS), torch.ones(4)

    def collate(self, examples):
        return super().collate([(x - self.centre, y) for x, y in examples])

    def loss(self, model, batch):
        return self.criterion(model(batch[0]), batch[1])


class MakesOnTheCpu(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.ones(4))


@pytest.mark.slow_except("global-*inprocess")
@pytest.mark.parametrize("way", [WAYS[0], WAYS[-1]])
@pytest.mark.parametrize(
    "given",
    [
        lambda: {"loss": nn.CrossEntropyLoss(WEIGHTS)},
        lambda: {"loss": lambda out, y: cross_entropy(out, y, WEIGHTS), "strays": True},
        lambda: {"task": Weighted(), "strays": True},
        lambda: {"model": MakesOnTheCpu(4, 2), "strays": True},
    ],
    ids=["module", "global", "task", "forward"],
)
def test_tensors_on_the_cpu_follow_the_model(as_on_cpu, way, given):
    as_on_cpu(way, **{"model": nn.Linear(4, 2)} | given(), **examples())
    assert WEIGHTS.is_cpu


def test_a_write_to_a_tensor_on_the_cpu_is_refused_and_not_lost(on_gpu):
    def loss(outputs, labels):
        return (
            torch.zeros(len(labels)).add_(cross_entropy(outputs, labels, reduction="none")).mean()
        )

    with pytest.raises(ValueError, match="device=cpu"):
        on_gpu(model=nn.Linear(4, 2), loss=loss, **examples())


@pytest.mark.parametrize("conv", ["tf32", "ieee"])
def test_cudnns_precision_is_strict_inside_and_the_callers_after(conv):
    cudnn = torch.backends.cudnn
    before, cudnn.conv.fp32_precision = cudnn.conv.fp32_precision, conv
    try:
        with strict_float32(torch.device("cuda")):
            assert cudnn.conv.fp32_precision == cudnn.rnn.fp32_precision == "ieee"
            assert cudnn.deterministic and not cudnn.allow_tf32
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == (conv, "tf32")
        assert not cudnn.deterministic
    finally:
        cudnn.allow_tf32, cudnn.conv.fp32_precision = True, before


@pytest.mark.slow
@pytest.mark.parametrize("soft", [False, True])
def test_the_trial_gives_a_loss_on_probabilities_no_value_that_ends_the_gpus_use(as_on_cpu, soft):
    x = torch.randn(16, 4)
    rows = TensorDataset(x, x[:, :2].sigmoid() if soft else (x[:, :2] > 0).float())
    model = nn.Sequential(nn.Linear(4, 2), nn.Sigmoid())
    as_on_cpu(FAINT, model=model, loss=nn.BCELoss(torch.ones(2)), train_data=rows, test_data=rows)


def test_a_token_out_of_range_ends_the_run_and_is_named(run):
    """Always on the pretended GPU, since a real one would be lost to all later tests."""
    model = nn.Sequential(nn.Embedding(9, 3), nn.Flatten(), nn.Linear(12, 2))
    tokens = torch.ones(400, 4, dtype=torch.long)
    tokens[333] = 9
    held, rows = (TensorDataset(tokens[:n], torch.arange(n) % 2) for n in (8, 400))
    settings = f"{SMALL} dp=dp_sgd train.batch_size=400 device=cuda"
    with pretended_gpu(), pytest.raises((ValueError, RuntimeError), match="a label or a token"):
        run(settings, model=model, train_data=rows, test_data=held)
