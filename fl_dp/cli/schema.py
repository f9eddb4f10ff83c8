"""`fl-dp schema`: draft a table's schema, for a person to correct."""

import sys
import warnings
from pathlib import Path

from fl_dp.base.atomic import expanded, owner_only
from fl_dp.base.config.compose import load_config
from fl_dp.base.errors import InputError, warn
from fl_dp.base.imports import quick_imports
from fl_dp.cli.options import command_parser


def main(arguments: list[str]) -> int:
    parser = command_parser("schema", "Draft a table's schema, for a person to correct.")
    parser.add_argument("path", type=Path, metavar="FILE", help="a table, or a folder of them")
    parser.add_argument(
        "overrides",
        nargs="*",
        help="how a run would read it, such as data.label=NAME or data.header=false",
    )
    parser.add_argument("--output", "-o", type=Path, help="a new file for it; else it is printed")
    options = parser.parse_intermixed_args(arguments)
    config = load_config(["data=file", *options.overrides], options.config_dir)

    with quick_imports(for_good=True):
        from fl_dp.data.tables.fitting import draft_schema

    task = str(config.task.get("name", "auto"))
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        draft = draft_schema(expanded(options.path), config.data, task)
    for warning in caught:
        warn(str(warning.message))
    if options.output is None:
        # A redirected schema must be UTF-8, whatever the terminal's encoding.
        sys.stdout.buffer.write(draft.encode())
        sys.stdout.flush()
    else:
        _write(expanded(options.output), draft)
        print(f"Wrote {options.output}.")
    warn(
        "This draft is not public: it was taken from the data. Replace its values with what is "
        'known without the data, and then delete its line "draft: true".'
        + ("" if config.data.label else " Give the label classes in place of categories.")
    )
    return 0


def _write(path: Path, draft: str) -> None:
    try:
        with open(path, "x", encoding="utf-8", opener=owner_only) as file:
            file.write(draft)
    except FileExistsError:
        raise InputError(
            f"{path} exists, and may hold corrections. Choose another --output."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose another --output."
        ) from None
