"""The options that subcommands share."""

from argparse import Action, ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from fl_dp.base.errors import InputError


def command_parser(command: str, description: str) -> ArgumentParser:
    parser = ArgumentParser(f"fl-dp {command}", description=description)
    parser.add_argument(
        "--config-dir",
        "-cd",
        action=_ConfigDir,
        metavar="DIR",
        help="a folder with your own presets and group choices, such as DIR/experiment/mine.yaml",
    )
    return parser


def config_parser(command: str, description: str, *, json: bool = True) -> ArgumentParser:
    """Make the parser of a command that takes a run's overrides, and perhaps prints JSON."""
    parser = command_parser(command, description)
    parser.add_argument("overrides", nargs="*", help="the config's overrides, as KEY=VALUE")
    if json:
        parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


class _ConfigDir(Action):
    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, option: str | None = None
    ) -> None:
        if not Path(values).is_dir():
            raise InputError(
                f"--config-dir={values}: there is no such folder. Name the one that holds your "
                "experiment/ or other config groups."
            )
        namespace.config_dir = Path(values).absolute()
