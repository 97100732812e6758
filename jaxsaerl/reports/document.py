"""What a report holds, and its forms as text: CSV, LaTeX, Markdown and HTML.

The blocks hold plain text. In every form a name stays text, whatever characters it has.
"""

import csv
import io
import math
import re
import unicodedata
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from jaxsaerl.reports.figures import Chart, one_line
from jaxsaerl.reports.statistics import Estimate

Value = str | float | Estimate | None
Columns = dict[str, Callable[[float], str] | None]
"""Each heading, and how its numbers are written. A column with None holds text."""


def number(value: float) -> str:
    """At least three significant digits, and all those before the point."""
    if value == 0 or not 1e-3 <= abs(value) < 1e9:
        return f"{value + 0.0:.3g}"
    decimals = 2 - math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:,.{max(decimals, 0 if abs(value) >= 1000 else 1)}f}"


def fraction(value: float) -> str:
    return f"{round(value, 2) + 0.0:.2f}"


def _shown(value: Value, show: Callable[[float], str] | None) -> str:
    if isinstance(value, Estimate):
        middle, low, high = (_shown(x, show) for x in value)
        return f"{middle} [{low}, {high}]" if math.isfinite(value.low) else middle
    if value is None or isinstance(value, str):
        return one_line(value or "")
    if not math.isfinite(value):
        return "" if math.isnan(value) else "never"
    return re.sub("^-", "−", (show or str)(value))


@dataclass
class Table:
    name: str
    """What its files are named after."""
    caption: str
    columns: Columns
    rows: Sequence[Sequence[Value]]
    data_only: bool = False
    """Too long to read, so written only as CSV."""

    def shown(self) -> tuple[list[bool], list[tuple[str, ...]]]:
        """Which of the columns that are not empty hold numbers, and their rows, headings first."""
        numeric, columns = [], []
        for place, (heading, show) in enumerate(self.columns.items()):
            if any(texts := [_shown(row[place], show) for row in self.rows]):
                numeric.append(show is not None)
                columns.append([heading, *texts])
        return numeric, list(zip(*columns, strict=True))


class Heading(NamedTuple):
    text: str
    level: int = 3


class Warnings(NamedTuple):
    lines: Sequence[str]


Block = str | Heading | Warnings | Table | Chart


def as_csv(table: Table) -> str:
    """Numbers are unrounded, and an interval's ends have columns of their own."""
    columns = []
    for place, heading in enumerate(table.columns):
        values = [row[place] for row in table.rows]
        parts = [x if isinstance(x, Estimate) else (x, None, None) for x in values]
        ends = ["", " low", " high"] if any(isinstance(x, Estimate) for x in values) else [""]
        for index, end in enumerate(ends):
            columns.append([heading + end, *(_csv_text(x[index]) for x in parts)])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(zip(*columns, strict=True))
    return text.getvalue()


def _csv_text(value: Value) -> str:
    if isinstance(value, str):
        text = one_line(value)
        # A spreadsheet would run it as a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return f"{value:.12g}" if isinstance(value, int | float) and not math.isnan(value) else ""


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


def _latex_text(text: str) -> str:
    return one_line(text).translate(_LATEX).replace("--", "-{}-").replace("--", "-{}-")


def as_latex(table: Table) -> str:
    """A tabular for \\input, so that the paper chooses the float and its caption."""
    numeric, rows = table.shown()
    heading, *body = (" & ".join(map(_latex_text, row)) + r" \\" for row in rows)
    alignment = "".join("r" if is_number else "l" for is_number in numeric)
    return "\n".join(
        [
            f"% {_latex_text(table.caption)}",
            r"% Needs \usepackage{booktabs}.",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", heading, r"\midrule", *body, r"\bottomrule"),
            "\\end{tabular}\n",
        ]
    )


_MARKUP = re.compile(r"[\\`*_\[\]|$#~]|^[-+=]|(?<=^\d)[.)](?= )")


def _markdown_text(text: str) -> str:
    return escape(_MARKUP.sub(r"\\\g<0>", one_line(text).strip()), quote=False)


def _markdown(block: Block) -> str:
    text = _markdown_text
    match block:
        case Heading():
            return f"{'#' * block.level} {text(block.text)}"
        case Warnings():
            return "\n".join(f"> - {text(line)}" for line in block.lines)
        case Chart():
            return f"![{block.name}](figures/{block.name}.png)\n\n{text(block.caption)}"
        case Table(data_only=True):
            return f"{text(block.caption)}: [{block.name}.csv](tables/{block.name}.csv)"
        case Table():
            numeric, (headings, *rows) = block.shown()
            lines = [[*map(text, headings)], ["--:" if x else "---" for x in numeric]]
            for row in rows:  # Numbers hold no markup, and read better without backslashes.
                lines.append([x if n else text(x) for n, x in zip(numeric, row, strict=True)])
            return "\n".join([text(block.caption), "", *(f"| {' | '.join(x)} |" for x in lines)])
    return text(block)


def as_markdown(title: str, blocks: Sequence[Block]) -> str:
    """It links to its figures."""
    return "\n\n".join(filter(None, map(_markdown, [Heading(title, 1), *blocks]))) + "\n"


_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc }
h3 { margin: 1.8rem 0 .4rem }
nav a { margin-right: 1rem; color: #0b5c99; display: inline-block }
figure { margin: 1rem 0 }
figcaption, .data { color: #555; font-size: 13.5px; margin: .4rem 0 }
img { max-width: 100%; zoom: .8 }
.scrolls { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .5rem; text-align: left; border-bottom: 1px solid #e3e3e3 }
th { border-bottom: 1.5px solid #444 }
td:first-child { min-width: 8rem }
.number { text-align: right }
.number span { white-space: nowrap; color: #555; font-size: 12.5px }
.warnings { background: #fff7e3; border-left: 4px solid #e69f00; padding: .6rem 1rem .6rem 2rem }
@media print { figure { break-inside: avoid } nav { display: none } }
"""


def _html_row(tag: str, numeric: Sequence[bool], texts: Sequence[str]) -> str:
    cells = ""
    for is_number, text in zip(numeric, map(escape, texts), strict=True):
        if is_number:  # In a wide table an interval may move below its value, but only as a whole.
            cells += f'<{tag} class="number">' + re.sub(r" (\[.*)", r" <span>\1</span>", text)
        else:
            cells += f"<{tag}>{text}"
        cells += f"</{tag}>"
    return f"<tr>{cells}</tr>\n"


def _html(block: Block, pictures: Mapping[str, bytes]) -> str:
    match block:
        case Heading():
            return f"<h3>{escape(block.text)}</h3>"
        case Warnings():
            items = "".join(f"<li>{escape(line)}</li>" for line in block.lines)
            return f'<ul class="warnings">{items}</ul>' if items else ""
        case Chart():
            picture = b64encode(pictures[block.name]).decode()
            image = f'<img alt="{block.name}" src="data:image/png;base64,{picture}">'
            return f"<figure>{image}<figcaption>{escape(block.caption)}</figcaption></figure>"
        case Table(data_only=True):
            return f'<p class="data">{escape(block.caption)}: tables/{block.name}.csv</p>'
        case Table():
            numeric, (headings, *rows) = block.shown()
            head = _html_row("th", numeric, headings)
            body = "".join(_html_row("td", numeric, row) for row in rows)
            table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
            caption = f"<figcaption>{escape(block.caption)}</figcaption>"
            return f'<figure>{caption}<div class="scrolls">{table}</div></figure>'
    return f"<p>{escape(block)}</p>"


def as_page(title: str, blocks: Sequence[Block], pictures: Mapping[str, bytes]) -> str:
    """It needs no other file, no script and no network. `pictures` has each chart's PNG."""
    title = escape(title)
    opening = [
        '<!DOCTYPE html>\n<html lang="en-GB">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n</head>\n<body>\n<h1>{title}</h1>",
    ]
    links: list[str] = []
    sections: list[str] = []
    for block in blocks:
        if isinstance(block, Heading) and block.level == 2:
            anchor = f"part-{len(links) + 1}"
            links.append(f'<a href="#{anchor}">{escape(block.text)}</a>')
            sections.append(f'<h2 id="{anchor}">{escape(block.text)}</h2>')
        else:
            (sections or opening).append(_html(block, pictures))
    contents = "<nav>" + "\n".join(links) + "</nav>" if len(links) > 1 else ""
    return "\n".join(filter(None, [*opening, contents, *sections, "</body>\n</html>\n"]))
