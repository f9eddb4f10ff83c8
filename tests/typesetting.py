"""Compiles a table with a real LaTeX, and reads the page back."""

import shutil
import subprocess

import pytest
from command_line import PATIENCE


def typeset(table, folder, preamble=""):
    """The text on the page, without any spaces. The table must fit an article's width."""
    needs = ("pdflatex", "kpsewhich", "pdftotext")
    if not all(map(shutil.which, needs)) or _run(["kpsewhich", "booktabs.sty"], folder).returncode:
        pytest.skip("texlive-latex-recommended or poppler-utils is not installed")
    (folder / "table.tex").write_text(table, encoding="utf-8")
    (folder / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}{preamble}\begin{{document}}"
        r"\begin{table}\centering\input{table}\end{table}\end{document}"
    )
    ended = _run(["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper"], folder)
    assert ended.returncode == 0 and "Overfull" not in ended.stdout, ended.stdout
    return "".join(_run(["pdftotext", "-raw", "paper.pdf", "-"], folder).stdout.split())


def _run(command, folder):
    return subprocess.run(
        command,
        cwd=folder,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=PATIENCE,
    )
