"""Hydra keeps its state in globals, and the caller may have an app of its own there."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase
from omegaconf.basecontainer import BaseContainer

from fl_dp.config.schema import Config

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
