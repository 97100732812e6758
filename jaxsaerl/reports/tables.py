"""A table as CSV and as LaTeX. In both a name stays text, whatever characters it has."""

import csv
import io
import math
import unicodedata

from jaxsaerl.reports.document import Cell, Table, one_line
from jaxsaerl.reports.statistics import Estimate

_GREEK = "αβγδεζηθικμνξπρστυφχψωΓΔΘΞΠΣΦΨΩ"


def _greek_command(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1]
    return f"$\\{name.title() if letter.isupper() else name.lower()}$"


_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After a row's \\, LaTeX would take these for its options.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {letter: _greek_command(letter) for letter in _GREEK}
    | {"λ": r"$\lambda$", "Λ": r"$\Lambda$", "−": "$-$", "`": r"\textasciigrave{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def as_csv(table: Table) -> str:
    """Numbers are unrounded, and an interval's ends have columns of their own."""
    wide = [
        any(isinstance(row[place], Estimate) for row in table.rows)
        for place in range(len(table.columns))
    ]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(
        column.heading + end
        for column, has_interval in zip(table.columns, wide, strict=True)
        for end in (("", " low", " high") if has_interval else ("",))
    )
    for row in table.rows:
        cells: list[Cell] = []
        for cell, has_interval in zip(row, wide, strict=True):
            cells += cell if isinstance(cell, Estimate) else [cell, *[None] * 2 * has_interval]
        writer.writerow(map(_csv_cell, cells))
    return text.getvalue()


def _csv_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        text = one_line(cell)
        # A spreadsheet would run it as a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return f"{cell:.12g}" if isinstance(cell, int | float) and not math.isnan(cell) else ""


def latex_text(text: str) -> str:
    return one_line(text).translate(_LATEX).replace("--", "-{}-").replace("--", "-{}-")


def as_latex(table: Table) -> str:
    """A tabular for \\input, so that the paper chooses the float and its caption."""
    columns, rows = table.shown()
    lines = [[column.heading for column in columns], *rows]
    heading, *body = (" & ".join(map(latex_text, line)) + r" \\" for line in lines)
    alignment = "".join("r" if column.show else "l" for column in columns)
    return "\n".join(
        [
            f"% {latex_text(table.caption)}",
            r"% Needs \usepackage{booktabs}.",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", heading, r"\midrule", *body, r"\bottomrule"),
            "\\end{tabular}\n",
        ]
    )
