"""`fl-dp export`: what may be handed to outsiders, which a run folder may not."""

from pathlib import Path

from fl_dp.base.atomic import share
from fl_dp.base.errors import warn
from fl_dp.cli.options import command_parser
from fl_dp.results.handover.export import export


def main(arguments: list[str]) -> int:
    parser = command_parser("export", "Write a run's model, preparation and statement, alone.")
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder of a run that has ended")
    parser.add_argument("destination", type=Path, metavar="DIR", help="a new or empty folder")
    options = parser.parse_args(arguments)
    cautions = export(options.run, options.destination)
    share(options.destination)
    for caution in cautions:
        warn(caution)
    print(f"Export: {options.destination}")
    return 0
