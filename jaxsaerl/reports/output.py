"""The report's folder. A list of its own files keeps a report from touching any other."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.reports.document import Document, Figure, Table
from jaxsaerl.reports.markdown import as_markdown
from jaxsaerl.reports.page import as_page
from jaxsaerl.reports.tables import as_csv, as_latex

PAGE, MARKDOWN, _INDEX = "report.html", "report.md", "report-files.json"
_OWN = re.compile(r"report\.(html|md)|figures/[a-z0-9-]+\.(png|pdf)|tables/[a-z0-9-]+\.(csv|tex)")
_MEND = "Choose another folder with --out."


def render(document: Document) -> dict[str, bytes]:
    """The content of every file of the report, by its path in the folder."""
    from jaxsaerl.reports.drawing import draw  # Input errors need not wait for Matplotlib.

    figures = [block for block in document.blocks() if isinstance(block, Figure)]
    tables = [block for block in document.blocks() if isinstance(block, Table)]
    _name_files(figures)
    _name_files(tables)
    content, pictures, texts = {}, {}, {}
    for figure in figures:
        pictures[figure.name], content[f"figures/{figure.name}.pdf"] = draw(figure)
        content[f"figures/{figure.name}.png"] = pictures[figure.name]
    for table in tables:
        texts[f"tables/{table.name}.csv"] = as_csv(table)
        if not table.data_only:
            texts[f"tables/{table.name}.tex"] = as_latex(table)
    texts |= {MARKDOWN: as_markdown(document), PAGE: as_page(document, pictures)}
    return content | {name: text.encode(errors="replace") for name, text in texts.items()}


def _name_files(blocks: Iterable[Figure | Table]) -> None:
    """Give each a name of its own that any file system, shell and LaTeX takes as it is."""
    taken = set()
    for block in blocks:
        stem = re.sub("[^a-z0-9]+", "-", block.name.lower())[:80].strip("-")
        block.name, copies = stem, 1
        while block.name in taken:
            copies += 1
            block.name = f"{stem}-{copies}"
        taken.add(block.name)


def check_folder(folder: Path, names: Iterable[str] = (PAGE, MARKDOWN)) -> set[str]:
    """Refuse a folder where `names` cannot be written harmlessly. Returns the last report's."""
    own = _own_files(folder)
    paths = {name: folder / name for name in names}
    for parent in {folder, *(path.parent for path in paths.values())}:
        existing = next(path for path in (parent, *parent.parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"{existing} is not a folder that can be written. {_MEND}")
    for name, path in paths.items():
        if os.path.lexists(path) and (name not in own or path.is_dir()):
            raise InputError(f"{path} is in the way, and no report wrote it. {_MEND}")
    return own


def _own_files(folder: Path) -> set[str]:
    index = folder / _INDEX
    if not os.path.lexists(index):
        return set()
    try:
        return {name for name in json.loads(index.read_bytes())["files"] if _OWN.fullmatch(name)}
    except (OSError, ValueError, TypeError, KeyError):
        raise InputError(f"{index} is not a report's list of its files. {_MEND}") from None


def write(folder: Path, content: Mapping[str, bytes]) -> None:
    """Put this report in the place of the folder's last."""
    earlier = check_folder(folder, content)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Listed before they are written, so that an interrupted report can be run again.
        _write_index(folder, earlier | set(content))
        for name in earlier:
            (folder / name).unlink(missing_ok=True)
        for name, data in content.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
        _write_index(folder, content)
    except OSError as error:
        raise InputError(f"cannot write a report in {folder}: {error.strerror}. {_MEND}") from None
    if any(name.startswith("figures/") for name in earlier):
        with suppress(OSError):  # Unless this report has none, it is not empty.
            (folder / "figures").rmdir()


def _write_index(folder: Path, names: Iterable[str]) -> None:
    index = {"format_version": files.FORMAT_VERSION, "files": sorted(names)}
    files.write_json(folder / _INDEX, index)
