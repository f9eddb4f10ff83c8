"""`fl-dp statement`: a run's guarantee, for those who must approve its model's release."""

import os
from pathlib import Path

from fl_dp.base.errors import InputError
from fl_dp.cli.options import command_parser
from fl_dp.results import written
from fl_dp.results.folder import STATEMENTS, claimed
from fl_dp.results.handover.ended import check_is_run, read_ended
from fl_dp.results.handover.statement import statement_files, statement_of


def main(arguments: list[str]) -> int:
    parser = command_parser("statement", "One page on what a run guarantees, and the same as YAML.")
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder of a run that has ended")
    folder = parser.parse_args(arguments).run
    check_is_run(folder)
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write to {folder}. Copy the run to a folder of your own.")
    # A run that resumed meanwhile would leave this with too low an ε.
    with claimed(folder, resuming=True):
        statement = statement_of(read_ended(folder))
        written.write(folder, statement_files(statement))
    for sentence in (*statement["do_not_release"], *statement["cautions"]):
        print(sentence)
    print(f"Statement: {' and '.join(str(folder / name) for name in STATEMENTS)}")
    return 0
