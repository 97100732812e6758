"""A MkDocs hook that fills reference.md from the docstrings and from each command's --help."""

import inspect
import io
from contextlib import redirect_stdout
from itertools import chain
from typing import Any

import jaxsaerl
from jaxsaerl.cli.main import COMMANDS, main
from jaxsaerl.cli.options import field_docs
from jaxsaerl.settings.algorithms import ALGORITHMS


def _entry(name: str, public: Any, level: str) -> str:
    if inspect.isfunction(public):
        bare = [
            p.replace(annotation=p.empty) for p in inspect.signature(public).parameters.values()
        ]
        call = name + str(inspect.Signature([p for p in bare if p.name not in ("self", "cls")]))
    else:
        call = f"class {name}"
    text = inspect.getdoc(public)
    if name in ("Played", "Simulator", "TaskFamily"):
        text += "".join(f"\n\n{field}: {about}" for field, about in field_docs(public).items())
    return f"{level} {name}\n\n```text\n{call}\n\n{text}\n```\n"


def _entries(name: str, public: Any, level: str) -> list[str]:
    if inspect.ismodule(public):
        inner = (_entries(f"{name}.{x}", getattr(public, x), level + "#") for x in public.__all__)
        return [f"{level} {name}\n\n{inspect.getdoc(public)}\n", *chain(*inner)]
    entries = [_entry(name, public, level)]
    for method, value in vars(public).items() if inspect.isclass(public) else ():
        function = getattr(value, "__func__", value)
        if inspect.isfunction(function) and function.__doc__ and not method.startswith("_"):
            entries.append(_entry(f"{name}.{method}", function, level + "#"))
    return entries


def python() -> str:
    return "\n".join(chain(*(_entries(x, getattr(jaxsaerl, x), "###") for x in jaxsaerl.__all__)))


def commands() -> str:
    variants = {"train": ALGORITHMS, "meta-train": ("goal-search", "esnps")}
    entries = []
    for command in COMMANDS:
        for words in [[command, name] for name in variants.get(command, ())] or [[command]]:
            with redirect_stdout(io.StringIO()) as text:
                main([*words, "--help"])
            entries.append(f"### jaxsaerl {' '.join(words)}\n\n```text\n{text.getvalue()}```\n")
    return "\n".join(entries)


def on_page_markdown(markdown: str, **_: Any) -> str:
    for marker, write in (("<!-- python -->", python), ("<!-- commands -->", commands)):
        markdown = markdown.replace(marker, write()) if marker in markdown else markdown
    return markdown
