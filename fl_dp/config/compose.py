"""From Hydra overrides to a checked `Config`."""

import re
import shlex
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra import compose, version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import setup_globals
from hydra.errors import (
    HydraException,
    MissingConfigException,
    OverrideParseException,
    SearchPathException,
)
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from fl_dp.config.isolation import own_hydra, store_schema
from fl_dp.config.quoting import quoted
from fl_dp.config.reuse import composed_quickly
from fl_dp.config.schema import Config, unknown_key, validated
from fl_dp.errors import InputError

Overrides = str | Sequence[str]
# Hydra crosses the keys of a sweep, so a study gives those that go together under this one.
RUNG = "rung"

# Hydra's state is global, and Flower loads a simulation's two apps in different threads.
_one_at_a_time = threading.RLock()

_PACKAGE = Path(__file__).resolve().parents[1]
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
