"""Which code is the user's, and what that code reaches by name."""

import site
import sys
import sysconfig
from collections.abc import Iterator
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


def globals_of(function: FunctionType) -> Iterator[str]:
    return (name for name in _names_in(function.__code__) if name in function.__globals__)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
