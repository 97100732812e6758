"""Meta-tests as tables and figures: return by adaptation step, and by noise level."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.reports.document import (
    MOST_LINES,
    Block,
    Cell,
    Column,
    Figure,
    Heading,
    Line,
    Plot,
    Table,
    Warnings,
    number,
)
from jaxsaerl.reports.grouping import Results
from jaxsaerl.reports.labels import spelt
from jaxsaerl.reports.meta_tests import FRESH, SELECTED, MetaTest, by_label, pool, read_tests, seeds
from jaxsaerl.reports.statistics import Estimate
from jaxsaerl.settings.fields import short_count
from jaxsaerl.settings.meta import AdaptSettings

_INTERVALS = " The 95% intervals are over training seeds, or over tasks where there is one seed."
_SELECTION = " A return as selected is the best of many noisy ones, so it is biased upward."
# A test on other physics, or with more rollouts, is another experiment.
_PROTOCOL = ("physics", "pipeline", "rollouts", "test_tasks", "goal_low", "goal_high")
_MOST_REFERENCES = 3
Groups = Mapping[str, Sequence[MetaTest]]


def adaptation(results: Results) -> Iterator[Block]:
    if not results.is_meta:
        return
    tests, notes = read_tests(results)
    for key in _PROTOCOL:
        if len(values := sorted({spelt(test.settings[key]) for test in tests})) > 1:
            notes.append(f"The tests' protocols differ: {key} is {' or '.join(values)}.")
    yield Heading("Methods by adaptation step")
    yield Warnings(notes)
    if not tests:
        yield "No meta-tests were found. Save what meta-test --json prints as RUN/tests/NAME.json."
        return
    groups, sweeps = by_label(tests, [test.name for test in tests]), _sweeps(tests)
    yield _steps_table(results.env, groups)
    shown = _to_draw(groups, sweeps)
    yield _steps_figure(results.env, groups, shown)
    yield from _episodes_figure(results.env, groups, shown)
    if sweeps:
        yield Heading("Return by noise level")
        yield from _by_noise(results.env, sweeps, groups, _sweep_styles(sweeps, groups, shown))


def _steps_table(env: str, groups: Groups) -> Table:
    width = max(tests[0].settings["steps"] for tests in groups.values()) + 1
    rows: list[list[Cell]] = []
    for kind in (FRESH, SELECTED):
        for label, tests in groups.items():
            if (band := pool(tests, kind)) is not None:
                returns = [Estimate(*point) for point in band.T.tolist()]
                costs = mean_of_known([(t.gradient_steps, t.frames) for t in tests], axis=0)
                padding = [None] * (width - len(returns))
                rows.append([label, kind, *returns, *padding, seeds(tests), *costs])
    columns = [Column("Method"), Column("Return")]
    columns += [Column(f"Step {step}", number) for step in range(width)]
    columns += [
        Column("Seeds", str),
        Column("Gradient steps", short_count),
        Column("Frames", short_count),
    ]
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


def _steps_figure(env: str, groups: Groups, shown: Sequence[str]) -> Figure:
    fresh, selected = [], []
    for style, label in enumerate(shown):
        band = pool(groups[label], FRESH)
        assert band is not None
        fresh.append(Line(label, np.arange(band.shape[1]), band, style))
        chosen = pool(groups[label], SELECTED)
        selected.append(fresh[-1] if chosen is None else fresh[-1]._replace(band=chosen))
    panels = [Plot("Adaptation step", f"Return, {FRESH}", fresh, scale="steps")]
    caption = f"Return on {env} by adaptation step." + _INTERVALS
    if any(SELECTED in groups[label][0].curves for label in shown):
        panels.append(Plot("Adaptation step", f"Return, {SELECTED}", selected, scale="steps"))
        caption += _SELECTION + " A method that selects nothing is the same in both panels."
    caption += " The table has the remaining tests." * (len(shown) < len(groups))
    return Figure(f"adaptation-{env}", env, caption, panels)


def _episodes_figure(env: str, groups: Groups, shown: Sequence[str]) -> Iterator[Figure]:
    lines, levels = [], []
    for style, label in enumerate(shown):
        band, spent = pool(groups[label], FRESH), np.array(groups[label][0].episodes or ())
        if band is not None and len(spent) == band.shape[1]:
            lines.append(Line(label, spent[spent > 0], band[:, spent > 0], style))
            levels += [(f"{label}, before adapting", band[0, 0])] * int(spent[0] == 0)
    if lines:
        panel = Plot("Episodes on the new task", "Return", lines, levels[:_MOST_REFERENCES], "log")
        caption = f"Return on {env} against the episodes that adapting spent." + _INTERVALS
        yield Figure(f"episodes-{env}", env, caption, [panel])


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
    groups = by_label(fixed, shared, ignoring=("alpha", "sigma"))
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
    band = pool(tests, kind)
    return Estimate(np.nan) if band is None else Estimate(*band[:, -1].tolist())


def _by_noise(
    env: str, sweeps: Groups, groups: Groups, styles: Mapping[str, int]
) -> Iterator[Block]:
    rows: list[list[Cell]] = []
    lines: dict[str, list[Line]] = {FRESH: [], SELECTED: []}
    for label, tests in sweeps.items():
        setting, levels = tests[0].noise_setting, sorted({test.level or 0.0 for test in tests})
        at = [[test for test in tests if test.level == level] for level in levels]
        for level, alike in zip(levels, at, strict=True):
            rows.append([label, setting, level, *(_last(alike, k) for k in lines), seeds(alike)])
        for kind, drawn in lines.items():
            band = np.array([_last(alike, kind) for alike in at]).T
            if label in styles and np.isfinite(band[0]).any():
                drawn.append(Line(f"{label} ({setting})", np.array(levels), band, styles[label]))
    maml = {
        label: tests for label, tests in groups.items() if tests[0].settings["method"] == "maml"
    }
    rows += [[label, None, None, _last(t, FRESH), None, seeds(t)] for label, t in maml.items()]
    columns = [Column("Method"), Column("Setting"), Column("Level", "{:g}".format)]
    columns += [*(Column(kind.capitalize(), number) for kind in lines), Column("Seeds", str)]
    caption = f"Return on {env} after the last adaptation step, by the scale of the noise."
    yield Table(f"noise-{env}", caption + _INTERVALS, columns, rows)
    marks = [(label, _last(tests, FRESH).value) for label, tests in maml.items()]
    panels = [
        Plot("Noise level", f"Return, {kind}", drawn, marks[:_MOST_REFERENCES], "log")
        for kind, drawn in lines.items()
        if drawn
    ]
    if panels:
        yield Figure(f"noise-{env}", env, caption + _INTERVALS, panels)
