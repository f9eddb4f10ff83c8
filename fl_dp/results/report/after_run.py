"""A run's own pages. Nothing of plotting is imported before its end."""

from pathlib import Path

from fl_dp.errors import cause_of, warn
from fl_dp.results import written
from fl_dp.results.folder import REPORT, STATEMENTS


def check_report_is_free(folder: Path) -> None:
    written.check_free(folder, [REPORT], "set report=false")


def write_report(folder: Path) -> None:
    try:
        from fl_dp.results.report.reading import read_run
        from fl_dp.results.report.writing import run_files

        written.write(folder, run_files(read_run(folder)))
    except Exception as error:
        warn(f"The results are saved, but {REPORT} is not. {cause_of(error)}")


def withdraw_pages(folder: Path) -> list[str]:
    """Once a run goes on, they state too low an ε. Returns a warning for each that has to stay."""
    return [
        f"{name} has been changed since fl-dp wrote it, and so is kept. Its ε is out of date."
        for name in written.remove(folder, (REPORT, *STATEMENTS))
    ]
