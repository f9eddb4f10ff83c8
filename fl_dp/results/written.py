"""Which pages, tables and plots in a folder are fl-dp's own, and so may be replaced or removed.

Their names are ones that users choose too, and users edit them. So a list beside them holds the
digest of each that was written, and any other file of such a name is the user's.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from fl_dp.base.atomic import owner_only, replacing, set_aside
from fl_dp.base.errors import InputError, cause_of, warn
from fl_dp.base.imports import quick_imports
from fl_dp.results.folder import REPORT, STATEMENTS, TABLES

_LIST = ".fl-dp-written"
_HEADER = "fl-dp files, format 1\n"
# How those begin that an earlier version wrote, or that were copied without their list.
_BEGINNINGS = {
    ".html": rb'(?s)<!doctype html>\n<html lang="en">\n.{0,300}<title>'
    rb"(fl-dp: |Privacy statement<|This model must not be released)",
    ".csv": rb"setting,status,runs,seeds,evaluated_on,",
    ".tex": rb"% Needs \\usepackage\{booktabs\}\. Scores are ",
    ".yaml": rb"format: 1\ndo_not_release:",
}
# A plot has no such mark, and was always written with this table.
_BESIDE_PLOTS = TABLES[0]


def check_free(folder: Path, names: Iterable[str], otherwise: str = "") -> None:
    """Refuse if writing `names` would cost the user a file. `otherwise` is a second way out."""
    _check_free(folder, names, otherwise, _listed(folder))


def write(folder: Path, files: Mapping[str, str | bytes], otherwise: str = "") -> None:
    """Write all of `files`, or none if one of them would replace the user's."""
    listed = _listed(folder)
    _check_free(folder, files, otherwise, listed)
    contents = {
        # A path in the text may hold bytes that the locale could not decode.
        name: content.encode(errors="surrogateescape") if isinstance(content, str) else content
        for name, content in files.items()
    }
    for name in contents.keys() - listed.keys():
        _keep_unlisted(folder / name)
    # Listed first, with what they replace, so that a kill leaves no file of ours unlisted.
    replaced = [(n, (folder / n).read_bytes()) for n in contents if (folder / n).exists()]
    lines = [f"{_digest(content)} {name}\n" for name, content in (*replaced, *contents.items())]
    with open(folder / _LIST, "a", encoding="utf-8", opener=owner_only) as file:
        file.write("".join([_HEADER] * (not file.tell()) + lines))
    for name, content in contents.items():
        with replacing(folder / name) as whole:
            whole.write(content)


def remove(folder: Path, names: Iterable[str]) -> list[str]:
    """Remove those that are fl-dp's own. Returns those that it wrote and the user has changed."""
    listed, changed = _listed(folder), []
    for name in (name for name in names if os.path.lexists(folder / name)):
        if not _is_own(folder / name, listed):
            changed += [name] * (name in listed)
        elif name in listed:
            (folder / name).unlink()
        else:
            _keep_unlisted(folder / name)
    return changed


def check_report_is_free(folder: Path) -> None:
    check_free(folder, [REPORT], "set report=false")


def write_report(folder: Path) -> None:
    """Write a run's own page. A failure is only a warning."""
    try:
        with quick_imports():
            from fl_dp.results.report.reading import read_run
            from fl_dp.results.report.writing import run_files

        write(folder, run_files(read_run(folder)))
    except Exception as error:
        warn(f"The results are saved, but {REPORT} is not. {cause_of(error)}")


def withdraw_pages(folder: Path) -> list[str]:
    """Remove the pages, whose ε is too low once a run goes on. Return a warning for any kept."""
    return [
        f"{name} has been changed since fl-dp wrote it, and so is kept. Its ε is out of date."
        for name in remove(folder, (REPORT, *STATEMENTS))
    ]


def _check_free(
    folder: Path, names: Iterable[str], otherwise: str, listed: Mapping[str, set[str]]
) -> None:
    for name in names:
        if os.path.lexists(folder / name) and not _is_own(folder / name, listed):
            raise InputError(
                f"{folder / name} is not a file that fl-dp wrote, or has been changed since, and "
                f"would be replaced. Move it away{otherwise and f', or {otherwise}'}."
            )


def _keep_unlisted(path: Path) -> None:
    """Set aside a file that looks like fl-dp's, as the user may have added to it."""
    if path.exists():
        warn(f"{path} may have been edited, so it is kept as {set_aside(path).name}.")


def _listed(folder: Path) -> dict[str, set[str]]:
    """Read the digests of all that was written under each name."""
    path, digests = folder / _LIST, dict[str, set[str]]()
    text = path.read_text("utf-8", "replace") if path.exists() else ""
    for digest, name in re.findall(r"(?m)^([0-9a-f]{64}) (.+)$", text):
        digests.setdefault(name, set()).add(digest)
    return digests


def _is_own(path: Path, listed: Mapping[str, set[str]]) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    if path.name in listed:
        return _digest(path.read_bytes()) in listed[path.name]
    if path.suffix not in _BEGINNINGS:
        return _BESIDE_PLOTS not in listed and _is_own(path.with_name(_BESIDE_PLOTS), listed)
    with path.open("rb") as file:
        return re.match(_BEGINNINGS[path.suffix], file.read(1024)) is not None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
