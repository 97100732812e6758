"""From a study's TOML file to its checked runs. A mistake is given its place in the file."""

import io
import json
import math
import os
import re
import tomllib
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.base.files import safe_name
from jaxsaerl.settings import algorithms, goal_search, meta, own
from jaxsaerl.settings.fields import check, refuse_unknown
from jaxsaerl.settings.listing import built_in_studies
from jaxsaerl.settings.run import MOST_RUNS, parse_seeds

Scale = Literal["smoke", "laptop", "overnight", "paper"]

_MOST_BYTES, _MOST_DEPTH = 2**22, 12
_BARE_COUNT = re.compile(r"[^#]*?[=\[,]\s*(\d[\d._]*[kKmMbBgG])\b")
_GRID = {"algorithms": object, "envs": object, "tasks": object, "seeds": object}
_GRID |= {"settings": dict, "tests": list}
_VARIANT = _GRID | {"label": str, "start_from": str}
_SCALE = _GRID | {"title": str, "note": str, "variants": list, "report": dict}
_TOP = _SCALE | {"scales": dict}
_REPORT = {"target_from": str, "floors": bool}
_ELSEWHERE = {"seed": "seeds", "env": "envs", "tasks": "tasks", "algorithm": "algorithms"}
_FORMS = {dict: "a table", list: "a list of tables", str: "text", bool: "true or false"}


def _decoded(data: bytes) -> str:
    """Windows' editors and shells write byte-order marks, UTF-16 and CRLF."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()


def _not_toml(path: Path, text: str, error: Exception) -> InputError:
    """The parser gives only a place, and what is wrong there may be invisible."""
    message = f"{path} is not valid TOML: {error}."
    if not (place := re.search(r"at line (\d+), column (\d+)", str(error))):
        return InputError(message)
    number, column = map(int, place.groups())
    line = text.split("\n")[number - 1]
    if count := _BARE_COUNT.match(line):
        return InputError(
            f'{path}, line {number}: a count with a letter needs quotes. Write "{count[1]}".'
        )
    if not (found := line[column - 1 : column]).isascii():
        name = unicodedata.name(found, ascii(found)).lower()
        return InputError(f"{message} That character is the {name}. Type a plain one in its place.")
    return InputError(f"{message} That line is {line[:80]!r}.")


def _check_size(value: Any, depth: int = 0) -> None:
    if depth > _MOST_DEPTH:
        raise ValueError(f"it is nested more than {_MOST_DEPTH} deep")
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError("it has an integer of more than 64 bits")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_size(item, depth + 1)


class StudyFile(NamedTuple):
    path: Path
    text: str

    @property
    def name(self) -> str:
        return safe_name(self.path.stem)

    @classmethod
    def find(cls, study: Any) -> "StudyFile":
        """A built-in study by its name, or a file."""
        if not isinstance(study, str | os.PathLike):
            raise InputError(
                f"a study is a built-in name or a TOML file's path, not a {type(study).__name__}."
            )
        path = built_in_studies().get(str(study)) or Path(os.path.expanduser(study))  # noqa: PTH111
        if not path.exists() and not path.suffix and len(path.parts) <= 1:
            raise unknown("study", str(study), built_in_studies())
        try:
            with path.open("rb") as file:
                data = file.read(_MOST_BYTES + 1)
            if len(data) > _MOST_BYTES:
                raise InputError(f"{path} is too large to be a study. Give a TOML file.")
            return cls(path, _decoded(data))
        except OSError as error:
            raise InputError(f"cannot read the study {path}: {error.strerror}.") from None
        except UnicodeError:
            raise InputError(f"{path} is not text. Save it as UTF-8 or UTF-16.") from None

    def _line(self, message: str) -> str:
        """The line that holds what `message` names, if only one can be meant."""
        lines = self.text.splitlines()
        quoted = re.findall(r"'([^']+)'", message.partition("Did you mean")[0])
        flags = [flag.replace("-", "[-_]") for flag in re.findall(r"--([a-z-]+)", message)]
        for pattern in (*map(re.escape, quoted[:1]), *flags[:1]):
            word = re.compile(rf"^[^#]*(?<![\w-]){pattern}(?![\w-])")
            if len(found := [n for n, line in enumerate(lines, 1) if word.search(line)]) == 1:
                return f", line {found[0]}"
        return ""

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Say where in the file the block's InputError lies."""
        try:
            yield
        except InputError as error:
            within = f", in {place}" if place else ""
            raise InputError(f"{self.path}{self._line(str(error))}{within}: {error}") from None

    def _check(self, table: Any, forms: Mapping[str, type], place: str) -> None:
        with self.at(place):
            for key, value in table.items():
                if key not in forms:
                    raise unknown("key", key, forms)
                fits = isinstance(value, forms[key])
                if not fits or (forms[key] is list and not all(type(x) is dict for x in value)):
                    raise InputError(f"{key!r} must be {_FORMS[forms[key]]}.")
        prefix = f"{place}." if place else ""
        for number, variant in enumerate(table.get("variants", ()), 1):
            self._check(variant, _VARIANT, f"{prefix}variants[{number}]")
        if "report" in table:
            self._check(table["report"], _REPORT, f"{prefix}report")

    def scales(self) -> dict[str | None, dict[str, Any]]:
        """The study at each scale that it has, or at None. All have been checked for their form."""
        try:
            top = tomllib.loads(self.text)
            _check_size(top)
        except (ValueError, RecursionError) as error:
            raise _not_toml(self.path, self.text, error) from None
        self._check(top, _TOP, "")
        found: dict[str | None, dict[str, Any]] = {}
        for name, table in top.pop("scales", {}).items():
            with self.at("scales"):
                if not isinstance(table, dict):
                    raise InputError(f"{name!r} must be a table.")
                scale = check("scale", Scale, name)
            self._check(table, _SCALE, f"scales.{name}")
            found[scale] = _under(top, table)
        return found or {None: top}


def _under(base: Mapping[str, Any], table: Mapping[str, Any]) -> dict[str, Any]:
    """`table`'s keys replace `base`'s, but settings are replaced one by one."""
    both = (*base.get("settings", {}).items(), *table.get("settings", {}).items())
    return {**base, **table, "settings": {name.replace("-", "_"): value for name, value in both}}


@dataclass(frozen=True, eq=False)
class Cell:
    """Runs that differ only in their seeds."""

    label: str
    algorithm: str
    task: str
    """The environment, or the family of tasks."""
    typed: str
    """The task as the study names it."""
    settings: dict[str, Any]
    places: dict[str, str]
    """The variant that gives each setting, or "" for the study itself."""
    seeds: list[int]
    tests: list[tuple[str, meta.MetaTestSettings]]
    """The label and the settings of each meta-test of a run."""
    frames: int
    """Of one run. For meta-training, if no episode ends early."""
    source: "Cell | None"
    """Each run starts from this cell's run with its seed."""

    @property
    def parts(self) -> dict[str, own.Own]:
        """The user's own."""
        return {name: x for name, x in self.settings.items() if isinstance(x, own.Own)}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@cache
def _list_settings() -> set[str]:
    """Those of which one value is a list."""
    groups = {group for entry in algorithms.ALGORITHMS.values() for group in entry.config.groups()}
    return {
        name
        for group in (*groups, *meta.GROUPS, *goal_search.GROUPS, meta.MetaTestSettings)
        for name, rule in get_type_hints(group).items()
        if any(get_origin(kind) is tuple for kind in (rule, *get_args(rule)))
    }


def _axes(settings: Mapping[str, Any]) -> dict[str, list[Any]]:
    """A list is an axis of the grid, unless it is one value of its setting."""
    axes = {}
    for key, value in settings.items():
        name, nested = key.replace("-", "_"), any(isinstance(x, list) for x in _listed(value))
        axes[name] = [value] if name in _list_settings() and not nested else _listed(value)
        if not axes[name]:
            raise InputError(f"{key!r} is an empty list. Give at least one value.")
    return axes


def _size(axes: Mapping[str, list[Any]]) -> int:
    return math.prod(map(len, axes.values()))


def _points(label: str, axes: Mapping[str, list[Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each combination, with a label that adds the settings that vary."""
    for values in product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        varied = (f"{name}={value}" for name, value in point.items() if len(axes[name]) > 1)
        yield " ".join([label, *varied]).strip(), point


def _tests(tables: list[dict[str, Any]], algorithm: str) -> list[tuple[str, meta.MetaTestSettings]]:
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
            test = meta.MetaTestSettings.pick(point)
            if test.method in meta.NEED_SPECIALISTS and algorithm != "esnps":
                raise InputError(f"the method {point['method']!r} needs the algorithm esnps.")
            tests.append((label, test))
    return tests


def _task_and_frames(algorithm: str, given: Mapping[str, Any]) -> tuple[str, int]:
    """Check a run's settings, and return its task's canonical name and its frames."""
    if "env" in given:
        values = algorithms.checked(algorithm, given)
        return values["env"], values["frames"]
    if algorithm == goal_search.NAME:
        values = goal_search.checked(given)
        return values["tasks"], values["frames"]
    if algorithm not in meta.ALGORITHMS:
        raise unknown("meta-training algorithm", algorithm, meta.ALGORITHMS)
    _, tasks, maml, parts = meta.checked(algorithm, given)
    models = 2 ** (parts.depth + 1) - 1 if algorithm == "esnps" else 1
    updates = models * maml.iterations
    if parts.warm_start and parts.base_iterations is not None:
        alone = parts.base_iterations + parts.depth * parts.warm_start
        updates += parts.base_iterations + (models - 1) * parts.warm_start - models * alone
    episodes = (maml.meta_batch or 0) * (maml.rollouts or 0) * (maml.inner_steps + 1)
    return tasks.tasks, updates * episodes * tasks.defaults.horizon


class _Variant:
    """One table of `variants`, over the study's own keys."""

    def __init__(self, study: Mapping[str, Any], variant: Mapping[str, Any], place: str) -> None:
        table = _under(study, variant)
        if ("envs" in table) == ("tasks" in table):
            raise InputError("give either envs, or tasks for meta-training.")
        self.key = "env" if "envs" in table else "tasks"
        self.tasks = _listed(table.get("envs", table.get("tasks")))
        self.algorithms = _listed(table.get("algorithms", []))
        names = (*self.algorithms, *self.tasks)
        if not (self.algorithms and self.tasks and all(isinstance(name, str) for name in names)):
            raise InputError('give algorithms and envs (or tasks) as names, such as ["ncs"].')
        for name in table["settings"].keys() & _ELSEWHERE:
            raise InputError(f"{name!r} is not among the settings. Use the key {_ELSEWHERE[name]}.")
        self.label, self.tests = table.get("label"), table.get("tests", [])
        if self.key == "env" and self.tests:
            raise InputError("tests are for meta-training. Use test_every among the settings.")
        self.seeds, self.axes = parse_seeds(table.get("seeds", 0)), _axes(table["settings"])
        self.start_from = table.get("start_from")
        if self.start_from is not None and "start_from" in self.axes:
            raise InputError("'start_from' is given as a label and as a setting. Keep one.")
        here = _under({}, variant)["settings"]
        self.places = {name: place if name in here else "" for name in self.axes}

    @property
    def size(self) -> int:
        tests = sum(_size(_axes(test)) for test in self.tests) or 1
        return len(self.algorithms) * len(self.tasks) * len(self.seeds) * _size(self.axes) * tests

    def _source(self, task: str, earlier: Mapping[str, Cell]) -> Cell | None:
        if self.start_from is None:
            return None
        if (source := earlier.get(self.start_from)) is None:
            fix = f"Choose from: {', '.join(earlier)}." if earlier else "Put that variant first."
            raise InputError(f"no earlier variant on {task} is called {self.start_from!r}. {fix}")
        for seed in sorted({*self.seeds} - {*source.seeds}):
            raise InputError(f"{source.label} has no seed {seed} to start from. Add it there.")
        return source

    def cells(self, earlier: Mapping[str, Mapping[str, Cell]]) -> Iterator[Cell]:
        """`earlier` has the cells so far, by their typed task and their label."""
        named = self.label is None or len(self.algorithms) > 1
        for algorithm, typed in product(self.algorithms, self.tasks):
            stem = " ".join(filter(None, [self.label, algorithm if named else None]))
            for label, point in _points(stem, self.axes):
                source = self._source(typed, earlier[typed])
                settings = own.adopt(point | {self.key: typed})
                starts = {"start_from": source.label} if source else {}
                task, frames = _task_and_frames(algorithm, settings | starts)
                yield Cell(
                    label=label or algorithm,
                    algorithm=algorithm,
                    task=task,
                    typed=typed,
                    settings=settings | starts,
                    places=self.places,
                    seeds=self.seeds,
                    tests=_tests(self.tests, algorithm) if self.key == "tasks" else [],
                    frames=frames,
                    source=source,
                )


def cells(file: StudyFile, study: Mapping[str, Any]) -> list[Cell]:
    """All of a study at one scale. Its size is checked first, and then every run."""
    variants = {}
    for number, table in enumerate(study.get("variants") or [{}], 1):
        place = f"variants[{number}]" if study.get("variants") else ""
        with file.at(place):
            variants[place] = _Variant(study, table, place)
    with file.at(""):
        if (size := sum(variant.size for variant in variants.values())) > MOST_RUNS:
            raise InputError(f"the grid has {size:,} runs, and at most {MOST_RUNS:,} are allowed.")
    found: dict[tuple[str, str], Cell] = {}
    earlier: dict[str, dict[str, Cell]] = defaultdict(dict)
    for place, variant in variants.items():
        with file.at(place):
            for cell in variant.cells(earlier):
                earlier[cell.typed][cell.label] = cell
                if found.setdefault((cell.label, cell.task), cell) is not cell:
                    raise InputError(
                        f"two sets of runs on {cell.task} are both called {cell.label}. Remove "
                        "one, or give each a label."
                    )
    return list(found.values())
