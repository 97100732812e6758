"""The report as one HTML page that needs no other file, no script and no network."""

from base64 import b64encode
from collections.abc import Mapping
from html import escape

from jaxsaerl.reports.document import Block, Document, Figure, Heading, Table, Warnings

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


def as_page(document: Document, pictures: Mapping[str, bytes]) -> str:
    """`pictures` holds the PNG of each figure, by name."""
    title, sections = escape(document.title), list(enumerate(document.sections, 1))
    links = "\n".join(f'<a href="#part-{n}">{escape(section.title)}</a>' for n, section in sections)
    parts = [
        '<!DOCTYPE html>\n<html lang="en-GB">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n</head>\n<body>\n<h1>{title}</h1>",
        *(_block(block, pictures) for block in document.opening),
        f"<nav>{links}</nav>" if len(sections) > 1 else "",
    ]
    for n, section in sections:
        parts.append(f'<h2 id="part-{n}">{escape(section.title)}</h2>')
        parts += [_block(block, pictures) for block in section.blocks]
    return "\n".join(filter(None, [*parts, "</body>\n</html>\n"]))


def _block(block: Block, pictures: Mapping[str, bytes]) -> str:
    match block:
        case Heading():
            return f"<h3>{escape(block.text)}</h3>"
        case Warnings():
            items = "".join(f"<li>{escape(line)}</li>" for line in block.lines)
            return f'<ul class="warnings">{items}</ul>' if items else ""
        case Figure():
            picture = b64encode(pictures[block.name]).decode()
            image = f'<img alt="{block.name}" src="data:image/png;base64,{picture}">'
            return f"<figure>{image}<figcaption>{escape(block.caption)}</figcaption></figure>"
        case Table(data_only=True):
            return f'<p class="data">{escape(block.caption)}: tables/{block.name}.csv</p>'
        case Table():
            caption = f"<figcaption>{escape(block.caption)}</figcaption>"
            return f'<figure>{caption}<div class="scrolls">{_table(block)}</div></figure>'
        case _:
            return f"<p>{escape(block)}</p>"


def _cell(text: str, is_number: bool) -> str:
    """In a wide table an interval may move below its value, but only as a whole."""
    value, _, interval = text.partition(" [")
    return (
        f"{escape(value)} <span>[{escape(interval)}</span>"
        if is_number and interval
        else escape(text)
    )


def _table(table: Table) -> str:
    columns, rows = table.shown()
    classes = [' class="number"' if column.show else "" for column in columns]

    def row(tag: str, texts: list[str]) -> str:
        cells = (
            f"<{tag}{c}>{_cell(t, bool(c))}</{tag}>" for c, t in zip(classes, texts, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>\n"

    head = row("th", [column.heading for column in columns])
    return (
        f"<table><thead>{head}</thead><tbody>{''.join(row('td', r) for r in rows)}</tbody></table>"
    )
