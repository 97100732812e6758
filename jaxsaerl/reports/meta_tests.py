"""The saved results of `meta-test`, labelled, and pooled over training seeds."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.reports import statistics
from jaxsaerl.reports.grouping import Results
from jaxsaerl.reports.labels import Variant, distinguish
from jaxsaerl.reports.reading import Run
from jaxsaerl.settings.meta import MetaTestSettings

FRESH, SELECTED = "fresh rollouts", "as selected"
_KEYS = {FRESH: ("returns", "intervals"), SELECTED: ("selected_returns", "selected_intervals")}
_NOISE_SETTINGS = {"esnps": "alpha", "esnps-simple": "alpha", "psne": "sigma"}


@dataclass(frozen=True, eq=False)
class MetaTest:
    run: Run
    name: str
    settings: Mapping[str, Any]
    curves: Mapping[str, np.ndarray]
    """For fresh rollouts, and perhaps as selected: returns and their half-widths [2, steps + 1]."""
    gradient_steps: float
    frames: float
    episodes: list[float] | None = None
    """Spent on a task by each step. Format 1 did not record them."""

    @property
    def noise_setting(self) -> str:
        """The name of the setting that scales this method's noise, or nothing."""
        return _NOISE_SETTINGS.get(self.settings["method"], "")

    @property
    def level(self) -> float | None:
        """Its value. None also where ESNPS finds its own."""
        return self.settings.get(self.noise_setting)


def read_tests(results: Results) -> tuple[list[MetaTest], list[str]]:
    """The environment's meta-tests, and a note on each that is listed but cannot be used."""
    tests, notes = [], []
    for run in results.runs:
        found = sorted(run.entry.path.glob("tests/*.json"))
        unlisted = dict.fromkeys((f"tests/{path.name}" for path in found), "")
        for file, label in (run.entry.tests if run.entry.label else unlisted).items():
            which = f"{run.label}, seed {run.seed}: the test {label or file}"
            try:
                tests.append(_parse(run, label, json.loads((run.entry.path / file).read_bytes())))
            except FileNotFoundError:
                notes.append(f"{which} has not been run, or failed.")
            except (OSError, ValueError, TypeError, KeyError, AttributeError):
                notes.append(f"{which} is not what `meta-test --json` prints, and is left out.")
    return tests, notes


def _parse(run: Run, label: str, content: dict[str, Any]) -> MetaTest:
    settings = {field.name: content.get(field.name) for field in fields(MetaTestSettings)}
    steps, method = len(content["returns"]) - 1, str(content["method"])
    settings |= {"method": method, "steps": steps, "seed": None}
    settings |= {key: float(settings[key] or 0) or None for key in ("alpha", "sigma")}
    if "tuning" in content:  # Each seed then tuned its own.
        settings["later_rate"] = None
    curves = {
        kind: np.array([content[returns], content[intervals]], float).reshape(2, steps + 1)
        for kind, (returns, intervals) in _KEYS.items()
        if kind == FRESH or content.get(returns)
    }
    if steps < 0:
        raise ValueError("no returns")
    episodes = [float(count) for count in content.get("step_episodes", ())] or None
    settings["episodes"] = settings["episodes"] if method == "goal-search" else None
    costs = (float(content.get(key, np.nan)) for key in ("gradient_steps", "frames"))
    return MetaTest(run, label or method, settings, curves, next(costs), next(costs), episodes)


def by_label(
    tests: Sequence[MetaTest], names: Sequence[str], ignoring: Sequence[str] = ()
) -> dict[str, list[MetaTest]]:
    """The tests under their `names`, kept apart where their runs' labels or settings differ."""
    variants = []
    for name, test in zip(names, tests, strict=True):
        settings = {
            "run": test.run.label,
            **test.settings,
            "alpha": test.settings["alpha"] or "auto",
        }
        variants.append(Variant(name, "", settings | dict.fromkeys(ignoring)))
    groups = defaultdict(list)
    for label, test in zip(distinguish(variants), tests, strict=True):
        groups[label].append(test)
    return dict(groups)


def seeds(tests: Sequence[MetaTest]) -> int:
    return len({test.run for test in tests})


def pool(tests: Sequence[MetaTest], kind: str) -> np.ndarray | None:
    """The band [3, steps + 1] over training seeds, or over the tasks if there is one seed."""
    by_run = defaultdict(list)
    for test in tests:
        if kind in test.curves:
            by_run[test.run].append(test.curves[kind])
    # Tests of one run on other tasks are not further training seeds.
    curves = [mean_of_known(repeats, axis=0) for repeats in by_run.values()]
    if len(curves) > 1:
        return statistics.band(np.stack([returns for returns, _ in curves]))
    if not curves:
        return None
    returns, half_widths = curves[0]
    return np.stack([returns, returns - half_widths, returns + half_widths])
