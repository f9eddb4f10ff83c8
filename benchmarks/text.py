"""A step of DP-SGD on MiniLM with LoRA, beside Opacus and beside a step without DP.

The phrases are SST-2's if the variable SST2 names its training file, and otherwise made up with the
same lengths. The contenders take turns on the same phrases, and only fl-dp's time has tokenising.
"""

import copy
import csv
import os
import statistics
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
import workload
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer

from fl_dp.base.config.compose import load_config
from fl_dp.data.examples import Records
from fl_dp.experiments.preparation import Given, prepare
from fl_dp.federation.recipe import Recipe
from fl_dp.privacy.clipping import Diagnostics
from fl_dp.training.buckets import Buckets
from fl_dp.training.dp_sgd import private_steps
from fl_dp.training.local import descend
from fl_dp.training.network import Network

STEP, PADDED_BATCH, TURNS = 1024, 64, 3
SETTINGS = "+experiment=sst2_eps3 model.pretrained=sentence-transformers/all-MiniLM-L6-v2"
LORA = "finetune.lora.rank=8 finetune.lora.targets=[query,value]"
# Of SST-2's phrases, the tokens of the text at each 5% up to 95%, then at 99% and 100%.
WORDS = (1, 2, 2, 3, 4, 4, 5, 6, 6, 7, 8, 9, 11, 12, 14, 16, 18, 21, 25, 31, 42, 64)


def phrases() -> list[tuple[str, int]]:
    generator = np.random.default_rng(0)
    if path := os.environ.get("SST2"):
        table = pd.read_csv(path, sep="\t", quoting=csv.QUOTE_NONE, keep_default_na=False)
        return list(
            table[["sentence", "label"]].sample(STEP, random_state=0).itertuples(False, None)
        )
    shares = [*np.linspace(0, 0.95, 20), 0.99, 1]
    lengths = np.interp(generator.random(STEP), shares, WORDS).round().astype(int)
    return [("film " * length, row % 2) for row, length in enumerate(lengths)]


def ours(recipe: Recipe, examples: Records) -> Callable[[], None]:
    def step() -> None:
        network, stream = recipe.network, recipe.plan.stream("dp_sgd", 0, 1)
        network.load(network.initial, training=True)
        with private_steps(network, examples, recipe.plan, stream, Diagnostics()) as steps:
            descend(network, steps, recipe.config.train)

    return step


def without_dp(network: Network, batches: list) -> Callable[[], None]:
    """With the same kernels as ours."""

    def step() -> None:
        for batch in batches:
            with network.kernels.in_use():
                loss = network.loss(batch)
            torch.autograd.grad(loss, network.trainable)

    return step


def opacus(network: Network, batches: list) -> Callable[[], None]:
    model = GradSampleModule(copy.deepcopy(network.module).train())
    plain = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad])
    optimizer = DPOptimizer(plain, noise_multiplier=1, max_grad_norm=1, expected_batch_size=STEP)

    def step() -> None:
        for number, (inputs, labels) in enumerate(batches, 1):
            optimizer.signal_skip_step(number < len(batches))
            torch.nn.functional.cross_entropy(model(**inputs).logits, labels).backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def main() -> None:
    warnings.filterwarnings("ignore", "Full backward hook")
    pairs = phrases()
    config = load_config(f"{SETTINGS} {LORA} train.batch_size={STEP} device=cpu")
    recipe = prepare(config, Given(train_data=pairs, test_data=pairs[:8])).recipe
    network, task = recipe.network, recipe.network.task
    groups = Buckets(network, task, STEP).groups(map(task.encoded, pairs))
    buckets = [task.stacked(group, task.feed.bucket(group[0].length)) for group in groups]
    padded = [task.collate(pairs[n : n + PADDED_BATCH]) for n in range(0, STEP, PADDED_BATCH)]
    contenders = {
        "dp_sgd": ours(recipe, Records.of(pairs)),
        "without DP on buckets": without_dp(network, buckets),
        "Opacus on buckets": opacus(network, buckets),
        "Opacus on padded batches": opacus(network, padded),
    }
    turns = [
        {n: workload.timed(step, 1)[0] for n, step in contenders.items()} for _ in range(TURNS)
    ]
    seconds = {name: statistics.median(turn[name] for turn in turns[1:]) for name in contenders}
    for name, taken in seconds.items():
        print(f"  text.py {name}: {taken * 1000:,.0f} ms for {STEP:,} phrases")
    for upper, lower in (
        ("Opacus on padded batches", "dp_sgd"),
        ("Opacus on buckets", "dp_sgd"),
        ("dp_sgd", "without DP on buckets"),
    ):
        print(f"MiniLM with LoRA: {upper} / {lower}: {seconds[upper] / seconds[lower]:.2f}")


if __name__ == "__main__":
    main()
