"""The user's code, which goes to workers by value, and whether it has changed since."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, SimpleNamespace
from typing import Any, BinaryIO, cast

import cloudpickle
import torch
from torch.utils.data import Dataset
from xxhash import xxh3_128

from fl_dp.learning.resident import digest_of


class OwnCode:
    """Saves `value`, and keeps what of the user's it meets there, beside what is `given`."""

    def __init__(self, value: Any, file: BinaryIO, given: Iterable[Any]) -> None:
        met, own_modules = list(given), _own_modules()

        class Noting(cloudpickle.Pickler):
            def reducer_override(self, part: Any) -> Any:
                # A run trains a copy of the model, which the user's other code cannot reach.
                if not isinstance(part, torch.nn.Module) and _is_users(part, own_modules):
                    met.append(part)
                return super().reducer_override(part)

        with _by_value(own_modules):
            pickling = SimpleNamespace(__name__="cloudpickle", Pickler=Noting)
            torch.save(value, file, pickle_module=pickling)
        self._parts, self._own_modules = met, own_modules

    def digest(self) -> str:
        """It covers the globals and closures that they read. No client's data can hide a change."""
        checksum = xxh3_128()
        sink = cast(BinaryIO, SimpleNamespace(write=checksum.update))
        with _by_value(self._own_modules):
            _Digesting(sink, protocol=5).dump(self._parts)
        return checksum.hexdigest()


class _Digesting(cloudpickle.Pickler):
    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return str, (f"{part.shape} {part.dtype} {digest_of(part.to_dense())}",)
        return super().reducer_override(part)


def _is_users(part: Any, own_modules: set[str]) -> bool:
    home = (part if isinstance(part, type | FunctionType) else type(part)).__module__
    is_installed = home in sys.modules and home not in own_modules and home != "__main__"
    return not is_installed or isinstance(part, Dataset)


def _own_modules() -> set[str]:
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    names = set()
    for name, module in list(sys.modules.items()):
        facts = getattr(module, "__dict__", {})
        file = str(facts.get("__file__"))
        is_own = file.endswith(".py") and os.path.isabs(file) and not file.startswith(installed)
        is_wanted = name.partition(".")[0] not in ("fl_dp", "__main__", "__mp_main__")
        if is_own and is_wanted and facts.get("__name__") == name:
            names.add(name)
    return names


@contextmanager
def _by_value(names: set[str]) -> Iterator[None]:
    """A module that a worker imported afresh would lack what a script has set in it."""
    with ExitStack() as undo:
        for name in (names & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield
