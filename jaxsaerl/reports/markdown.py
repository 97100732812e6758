"""The report as Markdown, which links to its figures."""

import re

from jaxsaerl.reports.document import Block, Document, Figure, Heading, Table, Warnings, one_line

_MARKUP = re.compile(r"[\\`*_\[\]|$#~]|^[-+=]|(?<=^\d)[.)](?= )")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text).strip()).translate(_ENTITIES)


def as_markdown(document: Document) -> str:
    parts = [f"# {_text(document.title)}", *map(_block, document.opening)]
    for section in document.sections:
        parts += [f"## {_text(section.title)}", *map(_block, section.blocks)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _block(block: Block) -> str:
    match block:
        case Heading():
            return f"### {_text(block.text)}"
        case Warnings():
            return "\n".join(f"> - {_text(line)}" for line in block.lines)
        case Figure():
            return f"![{block.name}](figures/{block.name}.png)\n\n{_text(block.caption)}"
        case Table(data_only=True):
            return f"{_text(block.caption)}: [{block.name}.csv](tables/{block.name}.csv)"
        case Table():
            return f"{_text(block.caption)}\n\n{_table(block)}"
        case _:
            return _text(block)


def _table(table: Table) -> str:
    columns, rows = table.shown()
    lines = [
        [_text(column.heading) for column in columns],
        ["--:" if column.show else "---" for column in columns],
        # Numbers hold no markup, and their intervals read better without backslashes.
        *([t if c.show else _text(t) for c, t in zip(columns, row, strict=True)] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
