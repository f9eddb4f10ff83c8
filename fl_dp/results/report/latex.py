"""Tables for LaTeX, in which any text stays text, and which compile under any of its engines."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

# A table of more characters has each spread below its mean, so that it fits a page.
_WIDEST = 73
# LaTeX names these as Unicode does.
_GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower() for letter in "αβγδζηθικμνξπρστυφχψω"
} | {"ε": "varepsilon", "λ": "lambda", "Δ": "Delta", "Σ": "Sigma", "Ω": "Omega"}
_ESCAPES = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": "{`}"}
    | {letter: f"$\\{name}$" for letter, name in _GREEK.items()}
    | {"±": r"$\pm$", "×": r"$\times$", "≤": r"$\leq$", "≥": r"$\geq$", "µ": r"$\mu$"}
    | {"−": "$-$", "²": "$^2$", "³": "$^3$", "°": r"$^\circ$", "·": r"$\cdot$"}
)
# What LaTeX sets in any font encoding: these, and Latin letters with any accent but the ogonek.
_KNOWN, _LAST_LATIN, _OGONEK = "ßæÆøØœŒłŁı–—‘’“”…", "\u017e", "\u0328"
# pdfLaTeX stops at any other character, unless the document has loaded an encoding that has it.
_FALLBACK = (
    r"\def\fldpchar#1#2{\ifnum0\ifdefined\Uchar1\fi\ifcsname\encodingdefault\string\k\endcsname"
    r"\ifcsname u8:\detokenize{#1}\endcsname1\fi\fi>0 #1\else[U+#2]\fi}%"
)


class Cell(NamedTuple):
    """A figure or a name, with any spread, and the letters of the notes that are about it."""

    text: str
    spread: str = ""
    letters: str = ""

    def __str__(self) -> str:
        spread, letters = self.spread and f" ± {self.spread}", self.letters and f" [{self.letters}]"
        return self.text + spread + letters


def latex_table(
    header: Sequence[str],
    rows: Sequence[Sequence[str | Cell]],
    footnotes: Sequence[str],
    remark: str,
    align: str = "r",
) -> str:
    """Write a `tabular`, with its notes below it and as wide as it is."""
    columns = zip(header, *rows, strict=True)
    stacked = sum(max(len(str(cell)) for cell in column) for column in columns) > _WIDEST

    def line(cells: Sequence[str | Cell]) -> str:
        # In braces, so that a leading [ or * is not read as an option of the line break before it.
        return " & ".join(f"{{{_cell(cell, stacked)}}}" for cell in cells) + r" \\"

    body = [
        rf"\sbox0{{\begin{{tabular}}{{@{{}}l{align * (len(header) - 1)}@{{}}}}",
        *(r"\toprule", line(header), r"\midrule", *map(line, rows), r"\bottomrule"),
        r"\end{tabular}}%",
        r"\parbox{\wd0}{\usebox0\par\smallskip\footnotesize\raggedright",
        *(rf"{_note(note)}\par" for note in footnotes),
    ]
    lines = [
        rf"% Needs \usepackage{{booktabs}}. {remark}",
        r"{\setlength{\tabcolsep}{4pt}%",
        *[_FALLBACK] * any(r"\fldpchar" in text for text in body),
        *body,
        "}}",
    ]
    return "\n".join(lines) + "\n"


def _cell(cell: str | Cell, stacked: bool) -> str:
    if isinstance(cell, str):
        return _text(cell)
    text = _text(re.sub(r"^-(?=[\d.,e+-]+$)", "−", cell.text))
    letters = cell.letters and rf"\textsuperscript{{{cell.letters}}}"
    spread = cell.spread and rf"{{\scriptsize$\pm${cell.spread}}}"
    if stacked and spread:
        return rf"\begin{{tabular}}[t]{{@{{}}c@{{}}}}{text}{letters}\\[-3pt]{spread}\end{{tabular}}"
    return text + spread + letters


def _note(note: str) -> str:
    text = re.sub(r"^\[([a-z]+)\] ", r"\\textsuperscript{\1}\\,", _text(note))
    return re.sub(r"\$\\delta\$ = 1e-0?(\d+)", r"$\\delta = 10^{-\1}$", text)


def _text(text: str) -> str:
    escaped = "".join(map(_character, unicodedata.normalize("NFC", " ".join(text.split()))))
    # TeX would make a dash of two hyphens.
    return re.sub("-(?=-)", "-{}", escaped)


def _character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    code, parts = f"{ord(character):04X}", unicodedata.normalize("NFD", character)
    if not character.isprintable():
        return f"[U+{code}]"
    is_latin = character <= _LAST_LATIN and parts[0].isascii() and _OGONEK not in parts
    return character if is_latin or character in _KNOWN else rf"\fldpchar{{{character}}}{{{code}}}"
