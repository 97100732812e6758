"""A MkDocs hook that fills reference.md from the docstrings and from each command's --help."""

import inspect
import io
from contextlib import redirect_stdout
from typing import Any

import jaxsaerl
from jaxsaerl.cli.main import COMMANDS, main
from jaxsaerl.settings.algorithms import ALGORITHMS


def _entry(name: str, public: Any, level: str) -> str:
    if inspect.isfunction(public):
        bare = [
            p.replace(annotation=p.empty) for p in inspect.signature(public).parameters.values()
        ]
        call = name + str(inspect.Signature([p for p in bare if p.name not in ("self", "cls")]))
    else:
        call = f"class {name}"
    return f"{level} {name}\n\n```text\n{call}\n\n{inspect.getdoc(public)}\n```\n"


def python() -> str:
    entries = []
    for name in jaxsaerl.__all__:
        entries.append(_entry(name, public := getattr(jaxsaerl, name), "###"))
        for method, value in vars(public).items() if inspect.isclass(public) else ():
            function = getattr(value, "__func__", value)
            if inspect.isfunction(function) and function.__doc__ and not method.startswith("_"):
                entries.append(_entry(f"{name}.{method}", function, "####"))
    return "\n".join(entries)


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
