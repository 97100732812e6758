"""Which folder holds each of a study's runs.

A run is known by all its settings as they are resolved today, defaults included. It goes to a
folder that has runs with those, whatever its name, or else to one that is named after them.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsaerl.algorithms import class_of
from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import Environment
from jaxsaerl.envs.load import load
from jaxsaerl.runs import job
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.training import with_source
from jaxsaerl.settings import meta, own
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.fields import flag, flatten
from jaxsaerl.settings.parts import unread
from jaxsaerl.studies.grid import Cell, StudyFile

# Runs that differ only in these are the same but for their luck and their rounding.
_INCIDENTAL = {*job.FREE, "seed", "chunk"} - {"stop_at"}


class CellFolder(NamedTuple):
    path: Path
    tests: list[str]
    """The file of each of the cell's meta-tests, within a run's folder."""

    def run(self, seed: int) -> RunFolder:
        return RunFolder(self.path / f"seed{seed}")

    def is_finished(self, seed: int) -> bool:
        run = self.run(seed)
        tested = all(files.json_holds(run.path / test, "returns") for test in self.tests)
        return run.is_finished() and tested


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]


def _loaded(settings: EnvSettings) -> Environment:
    with closing(load(settings)) as env:
        return env


def _resolved(cell: Cell, given: dict[str, Any], env_of: Any = _loaded) -> dict[str, Any]:
    """The config.json that a new run would have. It raises if the run could not start."""
    for name, part in cell.parts.items():
        if name != "env":
            own.part(name, part)
    if "env" in given:
        kind = class_of(cell.algorithm, given)
        config = kind.Config.of(**given)
        env = env_of(EnvSettings.pick(vars(config)))
        settings, protocol = flatten(kind.resolve(config, env)), env.protocol
    else:
        with closing(job.prepare(cell.algorithm, given)) as made:
            settings, protocol = made.settings, made.protocol
    about = {"algorithm": cell.algorithm, "kind": job.kind_of(cell.algorithm)}
    return files.plain(about | {"settings": settings, "protocol": protocol})


def _identity(cell: Cell, config: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: x for name, x in config["settings"].items() if name not in _INCIDENTAL}
    if cell.source and settings.get("start_from"):  # The study may have moved since.
        settings["start_from"] = Path(settings["start_from"]).parent.name
    return {"algorithm": config["algorithm"], **settings}


def _facts(config: Mapping[str, Any]) -> dict[str, Any]:
    """About the environment: what the settings leave unsaid."""
    facts = dict(config.get("protocol") or {})
    arguments = facts.pop("arguments", None)
    return facts | (arguments or {})


def _differing(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Migration gives an old run each new setting that would change what it did."""
    return [name for name, value in now.items() if saved.get(name, value) != value]


@cache
def _reads_alike(old: EnvSettings) -> bool:
    """Whether an earlier release made of a named environment just what this one does."""
    if own.is_own(old.env):
        return False
    envs = _loaded(old), _loaded(replace(old, env_format=None))
    then, now = ((env.spaces(), env.max_steps, env.protocol) for env in envs)
    return then == now


def _configs(place: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for folder in sorted(place.glob("seed*")):
        with suppress(InputError):  # A damaged run fails in its turn, and stops no other.
            config = RunFolder(folder).read_config()
            if config["settings"].get("env_format") and _reads_alike(
                EnvSettings.pick(config["settings"])
            ):
                config["settings"]["env_format"] = None
            yield folder, config


def _require_same(cell: Cell, given: dict[str, Any], place: Path, now: dict[str, Any]) -> None:
    identity = _identity(cell, now)
    for folder, saved in _configs(place):
        before = _identity(cell, saved)
        for name in _differing(before, identity):
            if name not in job.BUDGETS:  # `resume` may have raised those.
                raise InputError(
                    f"{folder} has {flag(name)} {before[name]}, and the study now means "
                    f"{identity[name]}. Move {place} away, or choose another --out."
                )
        if changed := _differing(_facts(saved), facts := _facts(now)):
            # An attribute that differs between any two instances says nothing.
            by_chance = _differing(facts, _facts(_resolved(cell, given)))
            for name in (name for name in changed if name not in by_chance):
                raise InputError(
                    f"the environment of {folder} had {name} {_facts(saved)[name]}, and now has "
                    f"{facts[name]}. Move {place.parent} away, or choose another --out."
                )


def _test_files(cell: Cell, config: Mapping[str, Any]) -> list[str]:
    if not cell.tests:
        return []
    from jaxsaerl.meta.goal_search import ROLLOUTS, usual_episodes

    # A test's own defaults follow from these.
    episodes = usual_episodes(np.size(config["protocol"]["goals"][0]))
    defaults = meta.TaskSettings.pick(config["settings"]).defaults, ROLLOUTS, episodes
    return [f"tests/{x.method}-{_digest(flatten(x), defaults)}.json" for _, x in cell.tests]


def _refuse_unread(file: StudyFile, configs: Mapping[Cell, Mapping[str, Any]]) -> None:
    read: dict[tuple[str, str], bool] = defaultdict(bool)
    for cell, config in configs.items():
        asked = [name for name in cell.places if cell.settings[name] is not False]
        ignored = unread(config["settings"], asked)
        for name in asked:
            read[cell.places[name], name] |= name not in ignored
    for place, name in (given for given in read if not read[given]):
        with file.at(place):
            raise InputError(f"no run that is given {flag(name)} reads it. Leave it out.")


def locate(file: StudyFile, cells: Sequence[Cell], out: Path) -> dict[Cell, CellFolder]:
    """Each cell's folder under `out`, or an InputError if its runs could not start there."""
    env_of, first_in = cache(_loaded), cache(lambda place: next(_configs(place), (None, None))[1])
    folders: dict[Cell, CellFolder] = {}
    configs: dict[Cell, dict[str, Any]] = {}
    for cell in cells:
        with file.at(""):
            source = {"start_from": folders[cell.source].run(0).path} if cell.source else {}
            planned = configs[cell.source] if cell.source else None
            given = with_source(cell.algorithm, cell.settings | source, planned=planned)
            configs[cell] = config = _resolved(cell, given, env_of)
            identity = _identity(cell, config)
            # The name of a user's family leaves out its arguments, and so does config.json.
            arguments = cell.typed if "tasks" in cell.parts else None
            name = f"{cell.algorithm}-{_digest(identity, arguments)}"
            place = out / files.safe_name(cell.task) / name
            if not place.exists() and not arguments:
                saved = {other: first_in(other) for other in sorted(place.parent.glob("*"))}
                same = (
                    other
                    for other, theirs in saved.items()
                    if theirs and not _differing(_identity(cell, theirs), identity)
                )
                place = next(same, place)
            _require_same(cell, given, place, config)
            folders[cell] = CellFolder(place, _test_files(cell, config))
    _refuse_unread(file, configs)
    return folders
