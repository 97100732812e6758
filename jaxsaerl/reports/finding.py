"""From the paths that the user gave to runs, each once, and the studies that list them."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.runs.folder import RunFolder

_MEND = "Give a run's folder, a folder of runs, or a study-NAME.json."


@dataclass
class Entry:
    """A run that was found, or that a study lists whether or not it exists."""

    path: Path
    label: str | None = None
    env: str | None = None
    seed: int | None = None
    tests: dict[str, str] = field(default_factory=dict)
    """The label of each meta-test's file."""
    other_labels: list[str] = field(default_factory=list)


class Study(NamedTuple):
    title: str
    note: str
    scale: str | None
    target_from: str | None
    entries: list[Entry]


def find(paths: Sequence[Path]) -> tuple[list[Study], list[Entry]]:
    """The studies at or below `paths`, and the runs: first the studies' own, in their order."""
    studies: dict[Path, Study] = {}
    unlisted: list[Entry] = []
    for path in paths:
        if not path.exists():
            RunFolder(path).read_config()  # Raises, with the nearest name.
        found = [path] if path.is_file() else list(_walk(path, set()))
        if not found:
            raise InputError(f"{path} holds no runs. {_MEND}")
        for place in found:
            if place.is_file():
                studies[place.resolve()] = _read_study(place)
            else:
                unlisted.append(Entry(place.resolve()))
    entries: dict[Path, Entry] = {}
    for entry in [*(entry for study in studies.values() for entry in study.entries), *unlisted]:
        first = entries.setdefault(entry.path, entry)
        first.tests |= {file: name for file, name in entry.tests.items() if file not in first.tests}
        if entry.label and entry.label not in (first.label, *first.other_labels):
            first.other_labels.append(entry.label)
    return list(studies.values()), list(entries.values())


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The manifests and run folders at or below `folder`. Links are followed, but only once."""
    if folder.resolve() in seen or not os.access(folder, os.R_OK | os.X_OK):
        return
    seen.add(folder.resolve())
    if _is_run(RunFolder(folder)):
        yield folder
    for child in sorted(folder.iterdir()):
        if child.is_dir() and not child.name.startswith("."):
            yield from _walk(child, seen)
        elif child.match("study-*.json") and _mentions(child, b'"format_version"'):
            yield child


def _is_run(folder: RunFolder) -> bool:
    """A damaged run counts, so that it is reported. Another program's config.json does not."""
    trained = folder.metrics.exists() and (folder.config.exists() or folder.summary.exists())
    return trained or _mentions(folder.config, b'"format_version"', b'"algorithm"')


def _mentions(path: Path, *words: bytes) -> bool:
    try:
        text = path.read_bytes()
    except OSError:
        return False
    return all(word in text for word in words)


def _read_study(path: Path) -> Study:
    try:
        content = json.loads(path.read_bytes())
        files.check_format(content, path)
        return Study(
            title=str(content.get("title") or content.get("name") or path.stem),
            note=str(content.get("note") or ""),
            scale=content.get("scale"),
            target_from=(content.get("report") or {}).get("target_from"),
            entries=[_entry(path.parent, run) for run in content["runs"]],
        )
    except InputError:
        raise
    except KeyError as error:
        reason = f"it lacks {error}"
    except (OSError, ValueError, TypeError, AttributeError, files.DamagedFileError) as error:
        reason = str(error)
    raise InputError(f"{path} is not a study's manifest ({reason}). {_MEND}")


def _entry(root: Path, run: dict[str, Any]) -> Entry:
    tests = {str(test["file"]): str(test["label"]) for test in run.get("tests") or []}
    path = (root / run["folder"]).resolve()
    return Entry(path, str(run["label"]), str(run["env"]), run.get("seed"), tests)
