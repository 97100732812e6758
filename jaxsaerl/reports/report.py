"""The public function: from folders to a written report."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxsaerl.base.errors import InputError
from jaxsaerl.reports import contents, output
from jaxsaerl.reports.baselines import find_baselines
from jaxsaerl.reports.controllers import with_controllers
from jaxsaerl.reports.finding import Entry, find
from jaxsaerl.reports.grouping import group_runs
from jaxsaerl.reports.reading import Run, read_run
from jaxsaerl.reports.targets import check_targets
from jaxsaerl.runs.folder import RunFolder


def report(
    *paths: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    target: float | Mapping[str, float] | None = None,
    target_from: str | None = None,
    floors: bool = False,
    controllers: Mapping[str, Any] | None = None,
    env: Any = None,
) -> dict[str, Any]:
    """Write tables, figures and one self-contained page about runs, finished or not.

    Args:
        *paths: Run folders, folders with runs below them, or studies' `study-NAME.json`.
        out: The report's folder. By default `report` under the one path given, or else here.
        target: The score to time runs to, or one for each environment by name. By default 90% of
            the way from random play to the best mean final score.
        target_from: The label whose mean final score is the target.
        floors: Measure random play and constant actions where no run has them yet.
        controllers: Your own functions by label, each played as by `evaluate` and shown as a row.
        env: Your own environment again, if the runs have one and `floors` or `controllers` play.

    Returns:
        The paths of the `page`, the `markdown`, their `folder` and all its `files`; the number of
        `runs` read; and the `warnings` at the top of the page.
    """
    if not paths:
        raise InputError("there is nothing to report on. Give a run's folder, or a folder of runs.")
    places = [_path(path) for path in paths]
    studies, entries = find(places)
    roots = [place.parent if place.is_file() else place for place in places]
    folder = _path(out) if out is not None else (roots[0] if len(roots) == 1 else Path()) / "report"
    output.check_folder(folder)
    runs = _read(entries, roots)
    everything, left_out = group_runs(runs)
    if not everything:
        if entries:
            RunFolder(entries[0].path).read_config()  # Raises, with the reason.
        raise InputError(f"{places[0]} lists no runs. Give a study that has some.")
    targets = check_targets(target, target_from, everything)
    if targets.label is None:
        chosen = (str(study.target_from) for study in studies if study.target_from)
        targets = targets._replace(label=next(chosen, None))
    measured = {results.env: find_baselines(results, floors, env) for results in everything}
    for results in everything if controllers else ():
        measured[results.env] = with_controllers(measured[results.env], results, controllers, env)
    labels = list(dict.fromkeys(run.label for run in runs if run.env is not None))
    warnings = [*contents.cautions(everything), *left_out]
    document = contents.compose(studies, everything, labels, measured, targets, warnings)
    content = output.render(document)
    output.write(folder, content)
    if floors:  # The page has these notes, but whoever asked for the baselines may not open it.
        warnings += [f"{name}: {found.note}" for name, found in measured.items() if found.note]
    return {
        "page": str(folder / output.PAGE),
        "markdown": str(folder / output.MARKDOWN),
        "folder": str(folder),
        "files": [str(folder / name) for name in sorted(content)],
        "runs": sum(len(results.runs) for results in everything),
        "warnings": warnings,
    }


def _path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{value!r} is not a path. Give each folder as an argument of its own.")
    return RunFolder(value).path


def _read(entries: Sequence[Entry], roots: Sequence[Path]) -> list[Run]:
    """The runs, named from the given folders down: a report may be shared."""
    common = Path(os.path.commonpath([root.resolve() for root in roots]))
    return [
        read_run(entry, Path(os.path.relpath(entry.path, common)).as_posix())
        if entry.path != common
        else read_run(entry, common.name)
        for entry in entries
    ]
