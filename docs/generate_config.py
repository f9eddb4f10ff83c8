"""Write docs/config.md from the config's schema: `python docs/generate_config.py`.

A key's meaning is the text under its field in the schema. That text is read here from the source,
so it costs a run nothing.
"""

import ast
import inspect
import json
from collections.abc import Iterator
from dataclasses import asdict, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import yaml

from fl_dp.base.config.schema import GROUP_KEYS, RULED_KEYS, Config, PretrainedConfig

PAGE = Path(__file__).with_name("config.md")
CONF = Path(__file__).parents[1] / "conf"

OPENING = """\
<!-- Written by `python docs/generate_config.py`. Edit the schema, and not this page. -->
# Config reference

```sh
fl-dp model=linear dp.trust=central dp.target_epsilon=3 rounds=5
fl-dp --cfg job    # print the config, and run nothing
```

fl-dp is a [Hydra](https://hydra.cc) app. Change a key with `KEY=VALUE`, choose from a group with
`GROUP=CHOICE`, and sweep with `-m KEY=A,B`. These *overrides* are the same on the command line and
in Python. Every value is checked before training, and a mistake exits 2 with the key's name.

A name or a path needs only the shell's own quotes. A comma outside brackets sweeps, `[...]` is a
list, `${...}` interpolates and `null` is no value, so a name that reads as one of those needs a
second pair of quotes: `"data.label='weight, kg'"`.

If a key that you set has no effect, such as `partition.alpha` on an IID partition, a warning says
so, unless it serves another job of the sweep. If ignoring it would give less privacy than you asked
for, as with a target under `dp=none`, the run is refused.

## Your own presets

```sh
mkdir -p my_conf/experiment
cat > my_conf/experiment/strict.yaml <<END
# @package _global_
dp: {trust: central, target_epsilon: 1}
END
fl-dp epsilon --config-dir my_conf +experiment=strict
```

Every command takes `--config-dir`, or `-cd`. That folder is searched after fl-dp's own, so give
your files new names.

## Groups

With the choice `custom`, `GROUP._target_` names [a class or function of yours](extending.md), and
`+GROUP.NAME=VALUE` adds an argument.
"""

# Each section's title, its opening words, and the first words of its keys. "" is the top level.
SECTIONS = [
    (
        "The run",
        "`hydra.run.dir` names [the run folder](runs.md). "
        "[Performance](performance.md) compares the engines.",
        [""],
    ),
    (
        "Data and clients",
        "See [Data](data.md) and [Tables](tables.md).",
        ["data", "partition", "clients"],
    ),
    (
        "Training",
        "See [Extending](extending.md) and [Pretrained models](pretrained.md).",
        ["model", "finetune", "personal", "train", "server"],
    ),
    (
        "Privacy",
        "See [Guarantees](privacy.md), [Budgets](budgets.md) and [Planning](planning.md).",
        ["dp", "budget", "evaluate", "projection"],
    ),
    ("Ray", "These apply to [`engine=flower`](flower.md).", ["flower"]),
]


class Key(NamedTuple):
    name: str
    kind: Any
    default: Any
    meaning: str | None


def meanings(section: type) -> dict[str, str]:
    """The text under each of the section's fields."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    return {
        field.target.id: " ".join(text.value.value.split())
        for field, text in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def keys(section: type, prefix: str = "") -> Iterator[Key]:
    described, defaults = meanings(section), asdict(section())
    for name, kind in get_type_hints(section).items():
        if is_dataclass(kind):
            yield from keys(kind, f"{prefix}{name}.")
        elif f"{prefix}{name}.name" in GROUP_KEYS.values():
            # A group that takes the user's own classes is a plain dict in the schema.
            yield Key(f"{prefix}{name}.name", kind, None, described.get(name))
        elif name != "left_open":
            yield Key(prefix + name, kind, defaults[name], described.get(name))


def choices(kind: Any) -> list[Any]:
    """All values of a type that has a fixed set of them."""
    if get_origin(kind) is Union and get_args(kind)[1:] == (type(None),):
        kind = get_args(kind)[0]
    return list(get_args(kind)) if get_origin(kind) is Literal else []


def values(default: Any, possible: list[Any]) -> str:
    shown = f"`{default}`" if isinstance(default, str) else json.dumps(default)
    others = ", ".join(f"`{value}`" for value in possible if value != default)
    return f"{shown} (or {others})" if others else shown


def default_of(key: Key) -> str:
    if key.name not in RULED_KEYS:
        return values(key.default, choices(key.kind))
    possible = ", ".join(f"`{value}`" for value in choices(key.kind))
    return "[by rule](planning.md#defaults)" + (f" ({possible})" if possible else "")


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in [header, *rows]]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def files_in(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def groups(left: dict[str, Key]) -> str:
    """The table of groups. It takes the keys that they set out of `left`."""
    listed = yaml.safe_load((CONF / "config.yaml").read_text(encoding="utf-8"))["defaults"]
    chosen = dict(pair for entry in listed if isinstance(entry, dict) for pair in entry.items())
    rows = [
        [f"`{group}=`", f"`{key}`", values(chosen[group], files_in(group)), left.pop(key).meaning]
        for group, key in GROUP_KEYS.items()
    ]
    presets = ", ".join(f"`{name}`" for name in files_in("experiment"))
    rows.append(["`+experiment=`", "many keys", f"none (or {presets})", "[A preset](results.md)."])
    return table(["Group", "Sets", "Default", "Meaning"], rows)


def reference() -> str:
    left = {key.name: key for key in [*keys(PretrainedConfig, "model."), *keys(Config)]}
    if missing := [name for name, key in left.items() if not key.meaning]:
        raise ValueError(f"Write a line of text under these fields of the schema: {missing}")
    parts = [OPENING, groups(left)]
    for title, opening, prefixes in SECTIONS:
        own = [
            left.pop(name)
            for prefix in prefixes
            for name in list(left)
            if (name.partition(".")[0] if "." in name else "") == prefix
        ]
        rows = [[f"`{key.name}`", default_of(key), key.meaning] for key in own]
        parts += [f"## {title}\n\n{opening}\n", table(["Key", "Default", "Meaning"], rows)]
    if left:
        raise ValueError(f"Add these keys to one of SECTIONS: {list(left)}")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
