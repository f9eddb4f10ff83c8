"""An object's own random generators, which must not repeat their draws in every copy."""

import pickle
import random
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

KINDS = torch.Generator, np.random.BitGenerator, np.random.RandomState, random.Random
# These are seeded for each client, so a copy goes on using them.
_NUMPYS = np.random.mtrand._rand
GLOBAL = torch.default_generator, _NUMPYS, _NUMPYS._bit_generator, vars(random)["_inst"]
# The place of the Mersenne twister's words in the state of torch's CPU generator.
_TWISTER_START, _TWISTER_WORDS = 3, 624

Key = Sequence[int]


def drawn_keys(count: int) -> list[Key]:
    """From torch's generator, so they repeat where dropout does, and are as secret as its masks."""
    keys: list[Key] = torch.randint(2**62, (count, 4), device="cpu").tolist()
    return keys


def next_key() -> Key:
    """The one that `drawn_keys` would give. torch's generator stays where it is."""
    state = torch.get_rng_state()
    (key,) = drawn_keys(1)
    torch.set_rng_state(state)
    return key


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    is_pythons = isinstance(generator, random.Random)
    return pickle.dumps(generator.getstate() if is_pythons else generator.state)


def streams_of(generators: Sequence[Any]) -> list[int]:
    """A number for each. Twins share one, as they may keep an image and its mask in step."""
    numbers: dict[bytes, int] = {}
    if len(generators) == 1:
        return [0]
    return [numbers.setdefault(state_of(each), len(numbers)) for each in generators]


def reseed(generator: Any, key: Key) -> None:
    seeds = np.random.SeedSequence(key)
    if isinstance(generator, np.random.BitGenerator):
        # In place, and with the seeds that `spawn` starts from.
        cast(Any, generator).__setstate__((type(generator)(seeds).state, seeds))
    elif isinstance(generator, np.random.RandomState):
        bits = type(generator._bit_generator)(seeds)
        generator.set_state(np.random.RandomState(bits).get_state(legacy=False))
    elif isinstance(generator, random.Random):
        generator.seed(seeds.generate_state(8).tobytes())
    else:
        generator.manual_seed(int(seeds.generate_state(1, np.uint64)[0]))
        if generator.device.type == "cpu":
            # A seed sets only 32 bits of it, few enough to try them all.
            words = np.random.SFC64(seeds).random_raw(_TWISTER_WORDS) >> np.uint64(32)
            state = generator.get_state()
            state.numpy().view(np.uint64)[_TWISTER_START:][:_TWISTER_WORDS] = words
            generator.set_state(state)
