"""From a study's tables to its checked runs."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.base.files import safe_name
from jaxsaerl.runs.job import FREE
from jaxsaerl.settings import algorithms, goal_search, meta, own
from jaxsaerl.settings.fields import flatten, refuse_unknown
from jaxsaerl.settings.launch import MOST_RUNS, parse_seeds
from jaxsaerl.studies.document import Document, under

_ELSEWHERE = {"seed": "seeds", "env": "envs", "tasks": "tasks", "algorithm": "algorithms"}


class Test(NamedTuple):
    """One `meta_test` of each of a cell's runs."""

    label: str
    settings: meta.MetaTestSettings

    @property
    def file(self) -> str:
        changed = _changed(flatten(self.settings), flatten(meta.MetaTestSettings()))
        return f"tests/{self.settings.method}-{_digest(changed)}.json"


class Cell(NamedTuple):
    """Runs that differ only in their seeds."""

    label: str
    algorithm: str
    task: str
    """The environment, or the family of tasks."""
    settings: dict[str, Any]
    seeds: list[int]
    tests: list[Test]
    frames: int
    """Of one run. For meta-training, if no episode ends early."""
    stem: PurePosixPath
    """It follows from the settings alone, so studies in one folder share their equal runs."""
    source: "Cell | None"
    """Each run starts from this cell's run with its seed."""

    def folder(self, seed: int) -> PurePosixPath:
        return self.stem / f"seed{seed}"


def _changed(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in values.items() if k not in FREE and v != defaults.get(k)}


def _digest(values: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _axes(settings: Mapping[str, Any]) -> dict[str, list[Any]]:
    """A list is an axis of the grid. One value of `hidden` is itself a list."""
    axes = {}
    for name, value in settings.items():
        single = name == "hidden" and not any(isinstance(x, list) for x in _listed(value))
        axes[name.replace("-", "_")] = values = [value] if single else _listed(value)
        if not values:
            raise InputError(f"{name!r} is an empty list. Give at least one value.")
    return axes


def _size(axes: Mapping[str, list[Any]]) -> int:
    return math.prod(map(len, axes.values()))


def _points(label: str, axes: Mapping[str, list[Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each combination, with a label that adds the settings that vary."""
    for values in product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        varied = (f"{name}={value}" for name, value in point.items() if len(axes[name]) > 1)
        yield " ".join([label, *varied]).strip(), point


class _Variant(NamedTuple):
    label: str | None
    algorithms: list[Any]
    key: str
    """The setting that names a task: env or tasks."""
    tasks: list[Any]
    seeds: list[int]
    axes: dict[str, list[Any]]
    tests: list[dict[str, Any]]
    start_from: str | None

    @classmethod
    def of(cls, table: Mapping[str, Any]) -> "_Variant":
        if ("envs" in table) == ("tasks" in table):
            raise InputError("give either envs, or tasks for meta-training.")
        key, tasks = ("env", table["envs"]) if "envs" in table else ("tasks", table["tasks"])
        names, tasks = _listed(table.get("algorithms", [])), _listed(tasks)
        if not (names and tasks and all(isinstance(name, str) for name in (*names, *tasks))):
            raise InputError('give algorithms and envs (or tasks) as names, such as ["ncs"].')
        for name in table["settings"].keys() & _ELSEWHERE:
            raise InputError(f"{name!r} is not among the settings. Use the key {_ELSEWHERE[name]}.")
        if key == "env" and table.get("tests"):
            raise InputError("tests are for meta-training. Use test_every among the settings.")
        seeds, axes = parse_seeds(table.get("seeds", 0)), _axes(table["settings"])
        if "start_from" in table and "start_from" in axes:
            raise InputError("'start_from' is given as a label and as a setting. Keep one.")
        tests, source = table.get("tests", []), table.get("start_from")
        return cls(table.get("label"), names, key, tasks, seeds, axes, tests, source)

    @property
    def size(self) -> int:
        tests = sum(_size(_axes(test)) for test in self.tests) or 1
        return len(self.algorithms) * len(self.tasks) * len(self.seeds) * _size(self.axes) * tests


def _tests(tables: list[dict[str, Any]], algorithm: str) -> list[Test]:
    tests = []
    for table in tables or [{}]:
        axes = _axes({name: value for name, value in table.items() if name != "label"})
        refuse_unknown(axes, meta.MetaTestSettings)
        usual = goal_search.NAME if algorithm == goal_search.NAME else meta.AdaptSettings.method
        methods = axes.setdefault("method", [usual])
        if any((method == goal_search.NAME) != (usual == goal_search.NAME) for method in methods):
            raise InputError("the method goal-search and the algorithm goal-search go together.")
        stem = table.get("label", methods[0] if len(methods) == 1 else "")
        for label, point in _points(str(stem), axes):
            tests.append(Test(label, meta.MetaTestSettings.pick(point)))
            if tests[-1].settings.method in meta.NEED_SPECIALISTS and algorithm != "esnps":
                raise InputError(f"the method {point['method']!r} needs the algorithm esnps.")
    return tests


def _meta_frames(algorithm: str, values: Mapping[str, Any]) -> int:
    _, tasks, maml, parts = meta.checked(algorithm, values)
    models = 2 ** (parts.depth + 1) - 1 if algorithm == "esnps" else 1
    updates = models * maml.iterations
    if parts.warm_start and parts.base_iterations is not None:
        alone = parts.base_iterations + parts.depth * parts.warm_start
        updates += parts.base_iterations + (models - 1) * parts.warm_start - models * alone
    episodes = (maml.meta_batch or 0) * (maml.rollouts or 0) * (maml.inner_steps + 1)
    return updates * episodes * tasks.defaults.horizon


def _cell(
    variant: _Variant, label: str, algorithm: str, given: dict[str, Any], source: Cell | None
) -> Cell:
    typed, given = given[variant.key], own.adopt(given)
    given |= {"start_from": str(source.stem)} if source else {}
    if variant.key == "tasks" and algorithm == goal_search.NAME:
        values = goal_search.checked(given)
        frames, tests = values["frames"], _tests(variant.tests, algorithm)
        named = {name: given[name] for name in ("tasks", "frames")}
        changed = _changed(values, goal_search.checked(named) | dict.fromkeys(named))
        changed |= {"tasks": typed} if own.is_own(values["tasks"]) else {}
    elif variant.key == "tasks":
        if algorithm not in meta.ALGORITHMS:
            raise unknown("meta-training algorithm", algorithm, meta.ALGORITHMS)
        values = flatten(*meta.checked(algorithm, given))
        frames, tests = _meta_frames(algorithm, given), _tests(variant.tests, algorithm)
        named = {name: given[name] for name in ("tasks", "iterations")}
        usual = flatten(*meta.checked(algorithm, named))
        # Folders are named against the released defaults, so that a name keeps its meaning.
        usual |= meta.original_settings(values["tasks"])
        usual["substeps"] = meta.TaskSettings.pick(given | {"substeps": None}).resolve().substeps
        changed = _changed(values, usual | dict.fromkeys(named))
        if own.is_own(values["tasks"]):  # A family's name leaves out its arguments.
            changed["tasks"] = typed
    else:
        values = algorithms.checked(algorithm, given)
        frames, tests = values["frames"], []
        changed = _changed(values, algorithms.defaults(algorithm))
    task = values[variant.key]
    stem = PurePosixPath(safe_name(task), f"{algorithm}-{_digest(changed)}")
    return Cell(label, algorithm, task, given, variant.seeds, tests, frames, stem, source)


def _source(variant: _Variant, task: str, earlier: Mapping[str, Cell]) -> Cell | None:
    if (label := variant.start_from) is None:
        return None
    if (source := earlier.get(label)) is None:
        known = f"Choose from: {', '.join(earlier)}." if earlier else "Put that variant first."
        raise InputError(f"no earlier variant on {task} is called {label!r}. {known}")
    if missing := [seed for seed in variant.seeds if seed not in source.seeds]:
        raise InputError(f"{source.label} has no seed {missing[0]} to start from. Add it there.")
    return source


def cells(document: Document, study: Mapping[str, Any]) -> list[Cell]:
    """All of a study at one scale. Its size is checked first, and then every run."""
    variants = {}
    for number, table in enumerate(study.get("variants") or [{}], 1):
        place = f"variants[{number}]" if study.get("variants") else ""
        with document.at(place):
            variants[place] = _Variant.of(under(study, table))
    with document.at(""):
        if (size := sum(variant.size for variant in variants.values())) > MOST_RUNS:
            raise InputError(f"the grid has {size:,} runs, and at most {MOST_RUNS:,} are allowed.")
    found: dict[tuple[str, str], Cell] = {}
    by_task: dict[str, dict[str, Cell]] = defaultdict(dict)
    for place, variant in variants.items():
        with document.at(place):
            for algorithm, task in product(variant.algorithms, variant.tasks):
                named = variant.label is None or len(variant.algorithms) > 1
                stem = " ".join(filter(None, [variant.label, algorithm * named]))
                for label, point in _points(stem, variant.axes):
                    label = label or algorithm
                    source = _source(variant, task, by_task[task])
                    cell = _cell(variant, label, algorithm, point | {variant.key: task}, source)
                    by_task[task][label] = cell
                    if found.setdefault((label, cell.task), cell) is not cell:
                        raise InputError(
                            f"two sets of runs on {cell.task} are both called {label}. Remove one, "
                            "or give each a label."
                        )
    return list(found.values())
