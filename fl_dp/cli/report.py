"""`fl-dp report`: tables and plots for runs that have ended."""

from pathlib import Path

from fl_dp.base.config.compose import run_folder
from fl_dp.base.errors import InputError
from fl_dp.base.imports import quick_imports
from fl_dp.cli.options import command_parser
from fl_dp.results import written
from fl_dp.results.folder import PLOT_FORMATS, REPORT, RESULT, holds_a_run
from fl_dp.results.report.comparison import compare
from fl_dp.results.report.reading import find_runs, read_run
from fl_dp.results.report.tables import show


def main(arguments: list[str]) -> int:
    parser = command_parser("report", "Tables and plots for finished runs.")
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="DIR", help="a run, or a folder with runs under it"
    )
    parser.add_argument(
        "--output", type=Path, help="where to write (default: a lone DIR, or else a new folder)"
    )
    options = parser.parse_intermixed_args(arguments)
    for folder in options.folders:
        if not find_runs([folder]):
            raise InputError(
                f"There is no {RESULT} in or under {folder}. Name the folder of a run or a sweep."
            )
    runs = [read_run(folder) for folder in find_runs(options.folders)]
    output = _output(options.output, options.folders)
    one_run = [run.folder for run in runs] == [options.folders[0].resolve()] and runs[0].record
    if holds_a_run(output) and [run.folder for run in runs] != [output.resolve()]:
        raise InputError(f"{output} holds a run and its own report. Choose another --output.")

    with quick_imports(for_good=True):
        from fl_dp.results.report import writing

    comparison = compare(runs)
    if one_run:
        files = writing.table_files(comparison) | writing.run_files(runs[0], PLOT_FORMATS)
    else:
        files = writing.comparison_files(comparison, output)
    try:
        output.mkdir(parents=True, exist_ok=True)
        written.write(output, files, "choose another --output")
    except OSError as error:
        raise InputError(
            f"Cannot write to {output}: {error.strerror}. Choose another --output."
        ) from error
    show(comparison, output / REPORT)
    return 0


def _output(chosen: Path | None, folders: list[Path]) -> Path:
    return chosen or (Path(f"{run_folder()}-report") if folders[1:] else folders[0])
