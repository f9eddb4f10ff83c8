"""The options that every subcommand takes."""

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
