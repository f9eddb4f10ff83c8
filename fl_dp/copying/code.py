"""Which code is the user's, and what that code reaches by name."""

import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType
from typing import Any

_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def package_of(code: Any) -> str:
    return str(code.__module__).partition(".")[0]


def is_users(code: Any) -> bool:
    """Whether a class or a function comes from neither Python, a library nor fl-dp."""
    is_function = isinstance(code, FunctionType)
    # A decorator's wrapper takes the `__module__` of what it wraps.
    return is_users_module(
        str(code.__globals__.get("__name__") if is_function else code.__module__)
    )


@cache
def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package in ("fl_dp", "torch", "numpy") or package in sys.builtin_module_names:
        return False
    file = getattr(sys.modules.get(name) or sys.modules.get(package), "__file__", None)
    return name == "__main__" or not str(file).startswith(_INSTALLED)


def methods_of(kind: type) -> Iterator[FunctionType]:
    """The user's own, but for the constructor, which a copy never runs."""
    for base in filter(is_users, kind.__mro__):
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            function = getattr(member, "__func__", function)
            if isinstance(function, FunctionType) and name != "__init__":
                yield function


def globals_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    known = function.__globals__
    return ((name, known[name]) for name in _names_in(function.__code__) if name in known)


def enclosed_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # A cell may be empty.
        with suppress(ValueError):
            yield name, cell.cell_contents


def named_by(met: Iterable[Any]) -> dict[int, Any]:
    """What these classes and functions reach other than through a copy, by its `id`."""
    found: dict[int, Any] = {}
    waiting = [(code, False) for code in met]
    while waiting:
        code, is_original = waiting.pop()
        if isinstance(code, type):
            waiting += [(method, True) for method in methods_of(code)]
            continue
        for _, value in (*globals_of(code), *(enclosed_by(code) if is_original else ())):
            if id(value) not in found and isinstance(value, FunctionType) and is_users(value):
                waiting.append((value, True))
            found[id(value)] = value
    return found


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
