"""From Hydra overrides to a checked `Config`, leaving the caller's own Hydra app as it was.

A test or a Flower app builds a client again and again, so a merge is kept for each set of choices.
"""

import pickle
import re
import shlex
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

from hydra import compose, version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import (
    HydraException,
    MissingConfigException,
    OverrideParseException,
    SearchPathException,
)
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException

from fl_dp.base.config.quoting import quoted
from fl_dp.base.config.schema import Config, unknown_key, validated
from fl_dp.base.errors import InputError

_OF_ONE_APP = (ConfigStore, GlobalHydra, JobRuntime, VersionBase)


@contextmanager
def own_hydra() -> Iterator[None]:
    """A Hydra that holds none of the caller's configs. Theirs is back after."""
    # Plugins store their configs only once, as they are imported.
    Plugins.instance()
    builtin = ConfigStore.instance().repo["hydra"]
    instances, resolvers = Singleton._instances, BaseContainer._resolvers
    Singleton._instances = {kind: one for kind, one in instances.items() if kind not in _OF_ONE_APP}
    BaseContainer._resolvers = dict(resolvers)
    try:
        ConfigStore.instance().repo["hydra"] = builtin
        yield
    finally:
        Singleton._instances, BaseContainer._resolvers = instances, resolvers


def store_schema() -> None:
    # Types are checked job by job, in `validated`: Hydra's own check would end a whole sweep
    # over one bad value, and would read `dp.secure_rng=2` as true.
    ConfigStore.instance().store(name="schema", node=asdict(Config()))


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
    composed: DictConfig = pickle.loads(_merged_groups(compose, choices, files))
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
def _merged_groups(compose: Compose, choices: tuple[str, ...], files: object) -> bytes:
    """`files` is there so that an edit counts. A pickle is the quickest copy of a config."""
    composed = compose(list(choices))
    with open_dict(composed.hydra):
        for key in set(composed.hydra) - {"run"}:
            del composed.hydra[key]
    return pickle.dumps(composed)


Overrides = str | Sequence[str]
# Hydra crosses the keys of a sweep, so a study gives those that go together under this one.
RUNG = "rung"

# Hydra's state is global, and Flower loads a simulation's two apps in different threads.
_one_at_a_time = threading.RLock()

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel holds conf/ inside the package, and a checkout beside it.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def override_list(overrides: Overrides) -> list[str]:
    """A list of overrides, from a list or from one string as typed in a shell."""
    try:
        return [*map(quoted, shlex.split(overrides) if isinstance(overrides, str) else overrides)]
    except ValueError as error:
        raise InputError(f"Cannot read the overrides {overrides!r}: {error}.") from None


def load_config(overrides: Overrides = (), config_dir: Path | None = None) -> Config:
    with _composed(overrides, config_dir) as composed:
        return _without_hydra(composed)


def config_and_folder(
    overrides: Overrides = (), config_dir: Path | None = None
) -> tuple[Config, Path]:
    """The config, and where Hydra would put its run."""
    with _composed(overrides, config_dir) as composed:
        folder = Path(str(composed.hydra.run.dir))
        return _without_hydra(composed), folder


def run_folder(overrides: Overrides = (), config_dir: Path | None = None) -> Path:
    return config_and_folder(overrides, config_dir)[1]


def from_hydra(composed: DictConfig) -> Config:
    with plain_errors():
        found = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    values = cast(dict[str, Any], found)
    return validated(Config, _merged(values, values.pop(RUNG, {})))


def _merged(values: Any, changes: Any) -> Any:
    if not (isinstance(values, dict) and isinstance(changes, dict)):
        return changes
    return values | {key: _merged(values.get(key), change) for key, change in changes.items()}


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn Hydra's long errors into one line that names the key."""
    try:
        yield
    except MissingConfigException as error:
        group, _, choice = (error.missing_cfg_file or "").rpartition("/")
        choices = ", ".join(error.options or ["those in conf/"])
        raise InputError(f"{group}={choice} is not valid. Choose one of {choices}.") from None
    except SearchPathException as error:
        raise InputError(f"{error}. Give --config-dir a folder that exists.") from None
    except OverrideParseException as error:
        raise InputError(
            f"Cannot read {error.override!r}. Write KEY=VALUE, and quote a value that has "
            "spaces: KEY='a value'."
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        text = str(error)
        if "+experiment=" in text:
            raise InputError("A preset needs a plus sign: +experiment=NAME.") from None
        if mistyped := re.match(r"Could not override '([^']+)'", text):
            raise unknown_key(mistyped[1]) from None
        raise InputError(" ".join(text.split())) from None


@contextmanager
def _composed(overrides: Overrides, config_dir: Path | None) -> Iterator[DictConfig]:
    """Its interpolations can be resolved only inside."""
    with plain_errors(), _one_at_a_time, own_hydra():
        version.setbase("1.3")
        setup_globals()
        if config_dir is None:
            yield composed_quickly(_compose, override_list(overrides), CONF_DIR)
        else:
            yield _compose(override_list(overrides), config_dir)


def _compose(overrides: list[str], config_dir: Path | None = None) -> DictConfig:
    """From our conf/, and then from `config_dir` as Hydra's --config-dir does."""
    store_schema()
    # Hydra's public initialisers take only one folder.
    search_path = create_config_search_path(str(CONF_DIR))
    if config_dir is not None:
        folder = f"file://{config_dir.absolute()}"
        search_path.prepend("command-line", folder, SearchPathQuery(provider="schema"))
    Hydra.create_main_hydra2("fl-dp", search_path)
    return compose("config", overrides, return_hydra_config=True)


def _without_hydra(composed: DictConfig) -> Config:
    with open_dict(composed):
        del composed["hydra"]
    return from_hydra(composed)
