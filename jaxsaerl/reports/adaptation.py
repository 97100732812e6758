"""The saved results of `meta-test`, pooled over seeds: return by step, and by noise level."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.reports import statistics
from jaxsaerl.reports.document import Block, Columns, Heading, Table, Value, Warnings, number
from jaxsaerl.reports.figures import MOST_LINES, Chart, Line, Plot
from jaxsaerl.reports.groups import EnvResults, distinguish, spelt
from jaxsaerl.reports.runs import ReportedRun
from jaxsaerl.reports.statistics import Estimate
from jaxsaerl.settings.fields import short_count
from jaxsaerl.settings.meta import AdaptSettings, MetaTestSettings

_FRESH, _SELECTED = "fresh rollouts", "as selected"
_KEYS = {_FRESH: ("returns", "intervals"), _SELECTED: ("selected_returns", "selected_intervals")}
_NOISE_SETTINGS = {"esnps": "alpha", "esnps-simple": "alpha", "psne": "sigma"}
_INTERVALS = " The 95% intervals are over training seeds, or over tasks where there is one seed."
_SELECTION = " A return as selected is the best of many noisy ones, so it is biased upward."
# A test on other physics, or with more rollouts, is another experiment.
_PROTOCOL = ("physics", "pipeline", "rollouts", "test_tasks", "goal_low", "goal_high")
_MOST_REFERENCES = 3


@dataclass(frozen=True, eq=False)
class MetaTest:
    run: ReportedRun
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


Groups = Mapping[str, Sequence[MetaTest]]


def adaptation(results: EnvResults) -> Iterator[Block]:
    if not results.is_meta:
        return
    tests, notes = _read_tests(results)
    for key in _PROTOCOL:
        if len(values := sorted({spelt(test.settings[key]) for test in tests})) > 1:
            notes.append(f"The tests' protocols differ: {key} is {' or '.join(values)}.")
    yield Heading("Methods by adaptation step")
    yield Warnings(notes)
    if not tests:
        yield "No meta-tests were found. Save what meta-test --json prints as RUN/tests/NAME.json."
        return
    groups, sweeps = _by_label(tests, [test.name for test in tests]), _sweeps(tests)
    yield _steps_table(results.env, groups)
    shown = _to_draw(groups, sweeps)
    yield _steps_figure(results.env, groups, shown)
    yield from _episodes_figure(results.env, groups, shown)
    if sweeps:
        yield Heading("Return by noise level")
        yield from _by_noise(results.env, sweeps, groups, _sweep_styles(sweeps, groups, shown))


def _read_tests(results: EnvResults) -> tuple[list[MetaTest], list[str]]:
    """The environment's meta-tests, and a note on each that is listed but cannot be used."""
    tests, notes = [], []
    for run in results.runs:
        for file, label in run.tests.items():
            which = f"{run.label}, seed {run.seed}: the test {label or file}"
            try:
                tests.append(_parse(run, label, json.loads((run.path / file).read_bytes())))
            except FileNotFoundError:
                notes.append(f"{which} has not been run, or failed.")
            except (OSError, ValueError, TypeError, KeyError, AttributeError):
                notes.append(f"{which} is not what `meta-test --json` prints, and is left out.")
    return tests, notes


def _parse(run: ReportedRun, label: str, content: dict[str, Any]) -> MetaTest:
    settings = {field.name: content.get(field.name) for field in fields(MetaTestSettings)}
    steps, method = len(content["returns"]) - 1, str(content["method"])
    settings |= {"method": method, "steps": steps, "seed": None}
    settings |= {key: float(settings[key] or 0) or None for key in ("alpha", "sigma")}
    if "tuning" in content:  # Each seed then tuned its own.
        settings["later_rate"] = None
    curves = {
        kind: np.array([content[returns], content[intervals]], float).reshape(2, steps + 1)
        for kind, (returns, intervals) in _KEYS.items()
        if kind == _FRESH or content.get(returns)
    }
    if steps < 0:
        raise ValueError("no returns")
    episodes = [float(count) for count in content.get("step_episodes", ())] or None
    settings["episodes"] = settings["episodes"] if method == "goal-search" else None
    costs = (float(content.get(key, np.nan)) for key in ("gradient_steps", "frames"))
    return MetaTest(run, label or method, settings, curves, next(costs), next(costs), episodes)


def _by_label(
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
        variants.append((name, "", settings | dict.fromkeys(ignoring)))
    groups = defaultdict(list)
    for label, test in zip(distinguish(variants), tests, strict=True):
        groups[label].append(test)
    return dict(groups)


def _seeds(tests: Sequence[MetaTest]) -> int:
    return len({test.run for test in tests})


def _pool(tests: Sequence[MetaTest], kind: str) -> np.ndarray | None:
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


def _steps_table(env: str, groups: Groups) -> Table:
    width = max(tests[0].settings["steps"] for tests in groups.values()) + 1
    rows: list[list[Value]] = []
    for kind in (_FRESH, _SELECTED):
        for label, tests in groups.items():
            if (band := _pool(tests, kind)) is not None:
                returns = [Estimate(*point) for point in band.T.tolist()]
                costs = mean_of_known([(t.gradient_steps, t.frames) for t in tests], axis=0)
                padding = [None] * (width - len(returns))
                rows.append([label, kind, *returns, *padding, _seeds(tests), *costs])
    columns: Columns = {
        "Method": None,
        "Return": None,
        **{f"Step {step}": number for step in range(width)},
    }
    columns |= {"Seeds": str, "Gradient steps": short_count, "Frames": short_count}
    caption = f"Mean return on held-out {env} tasks after each step, and the cost for one task."
    return Table(f"adaptation-{env}", caption + _INTERVALS + _SELECTION, columns, rows)


def _to_draw(groups: Groups, sweeps: Groups) -> list[str]:
    """A sweep has its own figure, so its method appears at the default level if that was run."""
    usual = {t.settings["method"] for tests in groups.values() for t in tests if _is_usual(t)}
    swept = {test for tests in sweeps.values() for test in tests}
    return [
        label
        for label, (test, *_) in groups.items()
        if test not in swept or _is_usual(test) or test.settings["method"] not in usual
    ][:MOST_LINES]


def _steps_figure(env: str, groups: Groups, shown: Sequence[str]) -> Chart:
    fresh, selected = [], []
    for style, label in enumerate(shown):
        band = _pool(groups[label], _FRESH)
        assert band is not None
        fresh.append(Line(label, np.arange(band.shape[1]), band, style))
        chosen = _pool(groups[label], _SELECTED)
        selected.append(fresh[-1] if chosen is None else fresh[-1]._replace(band=chosen))
    panels = [Plot("Adaptation step", f"Return, {_FRESH}", fresh, scale="steps")]
    caption = f"Return on {env} by adaptation step." + _INTERVALS
    if any(_SELECTED in groups[label][0].curves for label in shown):
        panels.append(Plot("Adaptation step", f"Return, {_SELECTED}", selected, scale="steps"))
        caption += _SELECTION + " A method that selects nothing is the same in both panels."
    caption += " The table has the remaining tests." * (len(shown) < len(groups))
    return Chart(f"adaptation-{env}", env, caption, panels)


def _episodes_figure(env: str, groups: Groups, shown: Sequence[str]) -> Iterator[Chart]:
    lines, levels = [], []
    for style, label in enumerate(shown):
        band, spent = _pool(groups[label], _FRESH), np.array(groups[label][0].episodes or ())
        if band is not None and len(spent) == band.shape[1]:
            lines.append(Line(label, spent[spent > 0], band[:, spent > 0], style))
            levels += [(f"{label}, before adapting", band[0, 0])] * int(spent[0] == 0)
    if lines:
        panel = Plot("Episodes on the new task", "Return", lines, levels[:_MOST_REFERENCES], "log")
        caption = f"Return on {env} against the episodes that adapting spent." + _INTERVALS
        yield Chart(f"episodes-{env}", env, caption, [panel])


def _is_usual(test: MetaTest) -> bool:
    return test.level == getattr(AdaptSettings, test.noise_setting, None)


def _sweeps(tests: Sequence[MetaTest]) -> Groups:
    """The tests of each method that was run at several levels and otherwise alike."""
    fixed = [test for test in tests if test.level is not None and test.level > 0]
    names = defaultdict(set)
    for test in fixed:
        names[test.settings["method"]].add(test.name)
    # A study may name each level differently, which leaves only the method's own name.
    shared = [
        t.name if len(names[t.settings["method"]]) == 1 else t.settings["method"] for t in fixed
    ]
    groups = _by_label(fixed, shared, ignoring=("alpha", "sigma"))
    return {label: group for label, group in groups.items() if len({t.level for t in group}) > 1}


def _sweep_styles(sweeps: Groups, groups: Groups, shown: Sequence[str]) -> dict[str, int]:
    """For each sweep that there is room for, its method's colour in the other figure if free."""
    methods = [groups[label][0].settings["method"] for label in shown]
    styles: dict[str, int] = {}
    for label, tests in list(sweeps.items())[:MOST_LINES]:
        own = [
            style for style, method in enumerate(methods) if method == tests[0].settings["method"]
        ]
        choices = [*own, *reversed(range(MOST_LINES))]
        styles[label] = next(style for style in choices if style not in styles.values())
    return styles


def _last(tests: Sequence[MetaTest], kind: str) -> Estimate:
    band = _pool(tests, kind)
    return Estimate(np.nan) if band is None else Estimate(*band[:, -1].tolist())


def _by_noise(
    env: str, sweeps: Groups, groups: Groups, styles: Mapping[str, int]
) -> Iterator[Block]:
    rows: list[list[Value]] = []
    lines: dict[str, list[Line]] = {_FRESH: [], _SELECTED: []}
    for label, tests in sweeps.items():
        setting, levels = tests[0].noise_setting, sorted({test.level or 0.0 for test in tests})
        at = [[test for test in tests if test.level == level] for level in levels]
        for level, alike in zip(levels, at, strict=True):
            rows.append([label, setting, level, *(_last(alike, k) for k in lines), _seeds(alike)])
        for kind, drawn in lines.items():
            band = np.array([_last(alike, kind) for alike in at]).T
            if label in styles and np.isfinite(band[0]).any():
                drawn.append(Line(f"{label} ({setting})", np.array(levels), band, styles[label]))
    maml = {
        label: tests for label, tests in groups.items() if tests[0].settings["method"] == "maml"
    }
    rows += [[label, None, None, _last(t, _FRESH), None, _seeds(t)] for label, t in maml.items()]
    columns: Columns = {"Method": None, "Setting": None, "Level": "{:g}".format}
    columns |= {kind.capitalize(): number for kind in lines} | {"Seeds": str}
    caption = f"Return on {env} after the last adaptation step, by the scale of the noise."
    yield Table(f"noise-{env}", caption + _INTERVALS, columns, rows)
    marks = [(label, _last(tests, _FRESH).value) for label, tests in maml.items()]
    panels = [
        Plot("Noise level", f"Return, {kind}", drawn, marks[:_MOST_REFERENCES], "log")
        for kind, drawn in lines.items()
        if drawn
    ]
    if panels:
        yield Chart(f"noise-{env}", env, caption + _INTERVALS, panels)
