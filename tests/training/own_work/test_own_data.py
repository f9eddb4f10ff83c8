import pickle
import random
import subprocess
import sys
from typing import ClassVar

import numpy as np
import pytest
import torch
from experiments.runs.run_cases import interrupt_after
from federation.ray.memory_grid import MemoryGrid
from torch import nn
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

import fl_dp
from fl_dp.data.limits import LIMITS

INPUTS = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
PAIRS = TensorDataset(INPUTS, (INPUTS[:, 0] > 0).long())
THREE = "clients.per_round=3 rounds=3 train.batch_size=8"


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


class Noting(Dataset):
    """Notes the draws of all three generators at each read."""

    # Each client reads a copy, so an attribute would stay empty.
    by_name: ClassVar = {}

    def __init__(self, name="only"):
        self.name, self.by_name[name] = name, []

    @property
    def draws(self):
        return self.by_name[self.name]

    def __len__(self):
        return 4

    def __getitem__(self, row):
        self.draws.append((float(torch.rand(())), np.random.rand(), random.random()))
        return PAIRS[row]


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("dp", ["update_gaussian", "dp_sgd"])
def test_a_clients_dataset_is_read_afresh_under_a_seed_for_that_client_and_round(run, dp):
    def draws():
        clients, by_round = {name: Noting(name) for name in "abc"}, []

        def collect(row):
            by_round.append([client.draws[-4:] for client in clients.values()])

        given = {"model": nn.Linear(4, 2), "train_data": clients, "test_data": PAIRS}
        run(f"{THREE} dp={dp}", on_round=collect, **given)
        return np.array(by_round)

    first = draws()
    assert len(np.unique(first)) == first.size == 3 * 3 * 4 * 3
    assert np.array_equal(first, draws())


@pytest.mark.parametrize(("lazy", "read_in_rounds"), [("false", False), ("true", True)])
def test_a_single_dataset_is_read_once_unless_it_is_lazy(run, lazy, read_in_rounds):
    data, reads = Noting(), []
    given = {
        "train_data": data,
        "test_data": PAIRS,
        "on_round": lambda _: reads.append(len(data.draws)),
    }
    run(f"rounds=2 clients.count=1 data.lazy={lazy}", **given)
    assert reads[1] - reads[0] == 4 * read_in_rounds


def test_a_set_beyond_the_limit_is_refused_early_and_told_to_be_lazy(run, monkeypatch):
    monkeypatch.setitem(LIMITS, "values", 100)
    with pytest.raises(ValueError, match=r"data\.lazy=true"):
        run("rounds=0", train_data=PAIRS)
    assert run("rounds=1 data.lazy=true", train_data=PAIRS).status == "finished"


class Keywords(nn.Linear):
    def forward(self, left, right):
        return {"logits": super().forward(torch.cat([left, right], dim=1))}


FORMS = {
    "pairs": (nn.Linear, lambda x, y: (x, y)),
    "lists": (nn.Linear, lambda x, y: (x.tolist(), [int(y)])),
    "dicts": (nn.Linear, lambda x, y: {"id": "text", "image": x.numpy(), "target": int(y)}),
    "keywords": (Keywords, lambda x, y: {"right": x[2:], "left": x[:2], "labels": y}),
    "pairs of dicts": (Keywords, lambda x, y: ({"left": x[:2], "right": x[2:]}, y)),
    "triples": (Keywords, lambda x, y: (x[:2], x[2:], y)),
}


@pytest.mark.slow_except(every=5)
@pytest.mark.parametrize("dp", ["update_gaussian", "dp_sgd train.batch_size=20"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_example_trains_as_tensors_do(run, form, dp):
    def weights(kind, clients, test):
        torch.manual_seed(0)
        # With no noise and whole batches, the extra draws for augmentation change nothing.
        settings = f"{THREE} precision=float64 dp={dp} dp.noise_multiplier=0"
        result = run(settings, model=kind(4, 2), train_data=clients, test_data=test)
        return result.state_dict, result.scores

    kind, shaped = FORMS[form]
    parts = [range(start, start + 20) for start in (0, 20, 40)]
    fast = {n: TensorDataset(*PAIRS[list(rows)]) for n, rows in enumerate(parts)}
    examples = [shaped(*pair) for pair in PAIRS]
    slow = {n: Subset(examples, rows) for n, rows in enumerate(parts)}
    torch.testing.assert_close(weights(kind, slow, examples), weights(nn.Linear, fast, PAIRS))


class Tagger(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("dp", ["none", "dp_sgd dp.noise_multiplier=0.1"])
def test_a_built_in_task_pads_sequences_and_leaves_the_padding_unscored(run, dp):
    rows = [torch.randint(1, 7, (1 + row % 5,)) for row in range(80)]
    data = [{"tokens": row.tolist(), "labels": row % 3} for row in rows]
    settings = f"dp={dp} clients.count=2 clients.per_round=2 rounds=6 train.lr=5 server.lr=1"
    result = run(settings, model=Tagger(7, 3), train_data=data, test_data=data)
    guesses = result.state_dict["weight"].argmax(dim=1)[torch.cat(rows)]
    assert result.accuracy == pytest.approx((guesses == torch.cat(rows) % 3).double().mean())
    assert result.accuracy > 0.9 and "padded with 0" in result.warnings[0]


def test_tensor_datasets_by_client_keep_the_fast_path_and_get_their_own_scores(run):
    clients = {
        name: TensorDataset(*PAIRS[rows])
        for name, rows in (("x", slice(50)), (7, slice(50, 60)), ("none", slice(0)))
    }
    result = run(f"{THREE} engine=batched", train_data=clients, test_data=clients)
    assert [scores["examples"] for scores in result.per_client.values()] == [50, 10, 0]
    together = (50 * result.per_client["x"]["loss"] + 10 * result.per_client["7"]["loss"]) / 60
    assert together == pytest.approx(result.loss)


def test_without_test_data_each_client_gives_some_of_its_own(run):
    result = run("rounds=1", train_data={"a": list(PAIRS)[:40], "b": list(PAIRS)[40:]})
    assert sum(entry["examples"] for entry in result.per_class) == 12
    assert result.config["clients"]["count"] == 2


def test_under_dp_sgd_an_example_that_cannot_be_read_counts_as_zero(run):
    class Torn(Noting):
        def __getitem__(self, row):
            return PAIRS[row] if row else 1 / 0

    given = {"model": nn.Linear(4, 2), "train_data": {"site": Torn()}, "test_data": PAIRS}
    assert "ZeroDivisionError" in run("rounds=1 dp=dp_sgd", **given).warnings[0]
    with pytest.raises(RuntimeError, match="Client 'site' failed in round 1: ZeroDivisionError"):
        run("rounds=1", **given)


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(PAIRS)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    ("overrides", "train", "cause"),
    [
        ("", {"train": PAIRS, "test": PAIRS}, "splits, not clients"),
        ("", {1: PAIRS, "1": PAIRS}, "differ as text"),
        ("", {"a": Streamed()}, "a length and an index"),
        ("", torch.utils.data.DataLoader(PAIRS, 6), r"Give its \.dataset"),
        ("clients.count=3", {"a": PAIRS}, "train_data names 1 clients"),
        ("engine=batched data.lazy=true", PAIRS, "engine=inprocess"),
        ("features=scattering data.lazy=true", PAIRS, "read once"),
        ("", [{"x": 1.0, "z": 0}] * 8, "Rename the label"),
        ("", [(torch.ones(2, n), 0) for n in range(1, 30)], "only the first dimension"),
    ],
)
def test_a_mistake_in_the_data_is_refused(run, overrides, train, cause):
    with pytest.raises(ValueError, match=cause):
        run(f"rounds=1 {overrides}", model=nn.Linear(4, 2), train_data=train)


def test_a_resume_refuses_another_lazy_set(run):
    given = {"model": nn.Linear(4, 2), "test_data": PAIRS}
    first = run("rounds=1 data.lazy=true", train_data=PAIRS, **given)
    with pytest.raises(ValueError, match="the data"):
        run(f"resume={first.folder}", train_data=TensorDataset(-INPUTS, PAIRS.tensors[1]), **given)


def backboned(width=2**14):
    model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 8), nn.Linear(8, 2))
    model[:2].requires_grad_(False)
    return model


def test_frozen_tensors_neither_travel_nor_are_checkpointed_and_the_result_is_whole(tmp_path):
    model, grid = backboned(), MemoryGrid(2)
    result = grid.run("rounds=2", tmp_path, model=model, train_data=PAIRS)
    carried = [len(pickle.dumps(reply)) for reply in grid.replies(None)]
    assert max(carried) < 10_000 and (tmp_path / "checkpoint.pt").stat().st_size < 20_000
    assert not (tmp_path / "frozen.pt").exists()
    stored = torch.load(tmp_path / "model.pt", weights_only=True)
    torch.testing.assert_close(stored, result.state_dict, rtol=0, atol=0)
    same = [torch.equal(tensor, stored[name]) for name, tensor in model.state_dict().items()]
    assert same == [True] * 4 + [False] * 2


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("width", [8, 2**14])
@pytest.mark.parametrize("ending", ["interrupted", "killed"])
def test_a_resumed_run_has_its_own_frozen_tensors_whatever_model_it_is_given(
    run, tmp_path, ending, width
):
    model, folder, kept = backboned(width), tmp_path / "broken", {}

    def stop(row):
        kept.update({file: file.read_bytes() for file in folder.glob("[!.]*")})
        interrupt_after(2)(row)

    with pytest.raises(KeyboardInterrupt):
        settings = f"rounds=4 report=false dp.secure_rng=false hydra.run.dir={folder}"
        fl_dp.run(settings, model=model, train_data=PAIRS, on_round=stop)
    for file in set(folder.glob("[!.]*")) | kept.keys() if ending == "killed" else ():
        file.write_bytes(kept[file]) if file in kept else file.unlink()
    resumed = fl_dp.run(f"resume={folder}", model=backboned(width), train_data=PAIRS)
    whole = run("rounds=4", model=model, train_data=PAIRS)
    torch.testing.assert_close(resumed.state_dict, whole.state_dict, rtol=0, atol=0)
    if width > 8:
        (folder / "model.pt").unlink()
        with pytest.raises(ValueError, match="frozen tensors are not those"):
            fl_dp.run(f"resume={folder}", model=backboned(width), train_data=PAIRS)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("width", [8, 2**14])
def test_what_a_client_writes_to_a_frozen_tensor_does_not_reach_the_next(run, width):
    seen = []

    class Scribbling(nn.Sequential):
        def forward(self, inputs):
            seen.append(float(self[1].weight[0, 0]))
            self[1].weight.data += inputs.mean()
            return super().forward(inputs)

    model = Scribbling(*backboned(width))
    result = run("rounds=2", model=model, train_data=PAIRS)
    assert set(seen[-8:]) == {float(model[1].weight[0, 0])}
    assert torch.equal(result.state_dict["1.weight"], model[1].weight)


LARGE = """
import pathlib, sys, torch, fl_dp

class Scans(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count
    def __len__(self):
        return self.count
    def __getitem__(self, row):
        return torch.full((1, 512, 512), row % 2 - 0.5), row % 2

layers = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(1, 2)
given = dict(model=torch.nn.Sequential(*layers), train_data=Scans(20_480), test_data=Scans(64))
settings = "data.lazy=true rounds=1 clients.count=10 clients.per_round=10 report=false"
result = fl_dp.run([*settings.split(), *sys.argv[1:]], **given)
# Not ru_maxrss, which starts at the peak of the process that started this one.
peak = pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
print(result.rounds_completed, peak)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory in Linux's units")
@pytest.mark.parametrize("dp", ["update_gaussian", "dp_sgd"])
def test_a_lazy_set_of_20_gb_trains_within_2_gb(tmp_path, monkeypatch, dp):
    # Huge pages for torch's large tensors. Most of the time would go to faults on small ones.
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "1")
    command = [sys.executable, "-c", LARGE, f"dp={dp}", f"hydra.run.dir={tmp_path}"]
    rounds, kilobytes = subprocess.check_output(command, text=True).split()[-2:]
    assert int(rounds) == 1 and int(kilobytes) < 2 * 10**6


def test_a_large_frozen_tensor_that_was_written_unseen_is_never_saved(run):
    class Hiding(nn.Sequential):
        def forward(self, inputs):
            if inputs.max() > 100:
                self[1].weight.data[0, 0] = inputs.max()
            return super().forward(inputs)

    train = TensorDataset(1000 * INPUTS, PAIRS.tensors[1])
    model = Hiding(*backboned())
    result = run("rounds=1", model=model, train_data=train, test_data=PAIRS)
    assert torch.equal(result.state_dict["1.weight"], model[1].weight)


def test_a_resume_sees_an_edit_to_any_example_in_memory(run):
    rows = [{"x": x, "label": y} for x, y in PAIRS]
    given = {"model": nn.Linear(4, 2), "train_data": {"site": rows}, "test_data": PAIRS}
    first = run("rounds=1", **given)
    rows[1] = rows[2]
    with pytest.raises(ValueError, match="the data"):
        run(f"resume={first.folder}", **given)


def test_a_lost_round_is_not_replayed_on_data_that_ignores_the_seed(tmp_path):
    class Unseeded(Noting):
        failing = False

        def __getitem__(self, row):
            if self.failing:
                raise KeyboardInterrupt
            return INPUTS[row] + np.random.default_rng().normal(), row % 2

    data = Unseeded()
    given = {"model": nn.Linear(4, 2), "train_data": {"site": data}, "test_data": PAIRS}
    with pytest.raises(KeyboardInterrupt):
        settings = f"rounds=3 report=false hydra.run.dir={tmp_path}"
        fl_dp.run(settings, on_round=lambda _: setattr(data, "failing", True), **given)
    data.failing = False
    assert [row["replies"] for row in fl_dp.run(f"resume={tmp_path}", **given).metrics] == [1, 0, 1]


def test_a_list_of_datasets_is_a_list_of_clients(run):
    inputs = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
    whole = torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0).long())
    parts = torch.utils.data.random_split(whole, [10, 20, 30], torch.Generator().manual_seed(0))
    settings = "model=linear rounds=2 clients.per_round=all"
    mapped = run(settings, train_data=dict(enumerate(parts)), test_data=dict(enumerate(parts)))
    listed = run(settings, train_data=parts, test_data=tuple(parts))
    assert listed.config["clients"]["count"] == 3 and [*listed.per_client] == ["0", "1", "2"]
    assert listed.loss == mapped.loss
    with pytest.raises(ValueError, match=r"train_data\[0\] is a Dataset, and train_data\[3\]"):
        run(settings, train_data=[*parts, whole[0]])
