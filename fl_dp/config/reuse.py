"""Hydra takes 0.1 s to merge the groups' files, which is longer than most clients train.

A test or a Flower app builds a client again and again, so a merge is kept for each set of choices.
"""

import pickle
import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, open_dict

Compose = Callable[[list[str]], DictConfig]

# It might read what Hydra notes about one call, such as its overrides or its directory.
_INTERPOLATION = re.compile(r"\$\{(?!now:)")


def composed_quickly(compose: Compose, overrides: list[str], conf: Path) -> DictConfig:
    """As `compose(overrides)`, which reads `conf`. Of Hydra's own keys it keeps `hydra.run`."""
    files = tuple((path, path.read_bytes()) for path in sorted(conf.rglob("*.yaml")))
    groups = {path.relative_to(conf).parts[0] for path, _ in files}
    parsed = OverridesParser.create().parse_overrides(overrides)
    texts = [*overrides, *(str(content) for _, content in files)]
    if any(map(_INTERPOLATION.search, texts)) or not all(map(_is_plain, parsed)):
        return compose(overrides)
    choices = tuple(str(each.input_line) for each in parsed if each.key_or_group in groups)
    composed: DictConfig = pickle.loads(_merged(compose, choices, files))
    settings = [each for each in parsed if each.key_or_group not in groups]
    ConfigLoaderImpl._apply_overrides_to_config(settings, composed)
    return composed


def _is_plain(override: Override) -> bool:
    """Whether it is a group's choice, or sets a key once all choices are merged."""
    key = override.key_or_group
    if override.is_sweep_override() or "/" in key:
        return False
    if key.startswith("hydra"):
        return key == "hydra.run.dir"
    return "." in key or not isinstance(override.value(), dict)


@lru_cache(maxsize=64)
def _merged(compose: Compose, choices: tuple[str, ...], files: object) -> bytes:
    """`files` is there so that an edit counts. A pickle is the quickest copy of a config."""
    composed = compose(list(choices))
    with open_dict(composed.hydra):
        for key in set(composed.hydra) - {"run"}:
            del composed.hydra[key]
    return pickle.dumps(composed)
