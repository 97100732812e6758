"""From run folders to a report: what it says, in which order, and its folder."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.reports import curves, document, figures, scores
from jaxsaerl.reports.adaptation import adaptation
from jaxsaerl.reports.document import Block, Heading, Table, Warnings
from jaxsaerl.reports.figures import Chart
from jaxsaerl.reports.groups import (
    CONSTANT,
    RANDOM,
    EnvResults,
    differences,
    group_runs,
    seed_notes,
)
from jaxsaerl.reports.runs import Manifest, find_runs, shortfall
from jaxsaerl.runs.folder import RunFolder

_FEW_SEEDS = 5
# Drawing is most of the time that a report on a whole suite of games takes.
_MOST_ENVS_FULLY_DRAWN = 20
_PAGE, _MARKDOWN, _INDEX = "report.html", "report.md", "report-files.json"
# A list of its own files keeps a report from touching any other.
_OWN = re.compile(r"report\.(html|md)|figures/[a-z0-9-]+\.(png|pdf)|tables/[a-z0-9-]+\.(csv|tex)")
_MEND = "Choose another folder with --out."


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
    controllers = controllers or {}
    if not isinstance(controllers, Mapping) or {RANDOM, CONSTANT} & controllers.keys():
        raise InputError("controllers must be a dictionary from labels of your own to functions.")
    places = [_path(path) for path in paths]
    studies, runs = find_runs(places)
    roots = [place.parent if place.is_file() else place for place in places]
    folder = _path(out) if out is not None else (roots[0] if len(roots) == 1 else Path()) / "report"
    _check_folder(folder)
    common = Path(os.path.commonpath([root.resolve() for root in roots]))
    for run in runs:
        run.read(common)
    everything, left_out = group_runs(runs)
    if not everything:
        if runs:
            RunFolder(runs[0].path).read_config()  # Raises, with the reason.
        raise InputError(f"{places[0]} lists no runs. Give a study that has some.")
    targets = curves.check_targets(target, target_from, everything)
    if targets.label is None:
        chosen = (str(study.target_from) for study in studies if study.target_from)
        targets = targets._replace(label=next(chosen, None))
    for results in everything:
        results.add_baselines(floors, controllers, env)

    labels = list(dict.fromkeys(run.label for run in runs if run.env is not None))
    warnings = [*_cautions(everything), *left_out]
    blocks = [*_introduction(studies, everything), Warnings(warnings), scores.every_run(everything)]
    blocks += _sections(everything, labels, targets)
    content = _files(studies[0].title if len(studies) == 1 else "Report", blocks)
    _write(folder, content)
    if floors:  # The page has these notes, but whoever asked for the baselines may not open it.
        warnings += [f"{x.env}: {x.baseline_note}" for x in everything if x.baseline_note]
    return {
        "page": str(folder / _PAGE),
        "markdown": str(folder / _MARKDOWN),
        "folder": str(folder),
        "files": [str(folder / name) for name in sorted(content)],
        "runs": sum(len(results.runs) for results in everything),
        "warnings": warnings,
    }


def _path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{value!r} is not a path. Give each folder as an argument of its own.")
    return RunFolder(value).path


def _cautions(everything: Sequence[EnvResults]) -> Iterator[str]:
    """What a reader must know before any number."""
    runs = [run for results in everything for group in results.groups.values() for run in group]
    if incomplete := shortfall(runs):
        yield f"Not every run is complete: {incomplete}. The sections name the seeds."
    for results in everything:
        yield from differences(results)


def _introduction(studies: Sequence[Manifest], everything: Sequence[EnvResults]) -> Iterator[Block]:
    for study in studies:
        words = [f"{study.title}:" if len(studies) > 1 else "", study.note]
        if text := " ".join(filter(None, [*words, study.scale and f"Scale: {study.scale}."])):
            yield text.removesuffix(":")
    runs = sum(len(results.runs) for results in everything)
    text = f"{_counted(runs, 'run')} on {_counted(len(everything), 'environment')}."
    text += " Brackets and bands are 95% intervals, and one seed gives none."
    if any(1 < len(s) < _FEW_SEEDS for results in everything for s in results.scores.values()):
        text += f" Bootstrap intervals from fewer than {_FEW_SEEDS} seeds tend to be too narrow."
    if len(everything) > _MOST_ENVS_FULLY_DRAWN:
        text += " With so many environments, targets and surrogates have tables but no figures."
    yield text


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _sections(
    everything: Sequence[EnvResults], labels: Sequence[str], targets: curves.Targets
) -> Iterator[Block]:
    scored = [results for results in everything if results.scores]
    # A task family's return after adaptation is not the same kind of score as a game's.
    compared = [results for results in scored if not results.is_meta] or scored
    overall = [
        *scores.aggregate(compared, labels),
        *scores.improvements(compared, labels, targets.label),
    ]
    yield from [Heading("Overall", 2), *overall] if overall else []
    brief = len(everything) > _MOST_ENVS_FULLY_DRAWN
    for results in everything:
        yield Heading(results.env, 2)
        yield Warnings(list(seed_notes(results)))
        yield from adaptation(results)
        yield from scores.final_scores(results)
        yield from scores.info_numbers(results)
        yield from curves.learning_curves(results, labels)
        details = (
            *curves.time_to_target(results, targets, labels),
            *curves.surrogate_accuracy(results, labels),
        )
        yield from (block for block in details if not (brief and isinstance(block, Chart)))


def _files(title: str, blocks: Sequence[Block]) -> dict[str, bytes]:
    """The content of every file of the report, by its path in the folder."""
    charts = [block for block in blocks if isinstance(block, Chart)]
    tables = [block for block in blocks if isinstance(block, Table)]
    _name_files(charts)
    _name_files(tables)
    content, pictures, texts = {}, {}, {}
    for chart in charts:
        pictures[chart.name], content[f"figures/{chart.name}.pdf"] = figures.draw(chart)
        content[f"figures/{chart.name}.png"] = pictures[chart.name]
    for table in tables:
        texts[f"tables/{table.name}.csv"] = document.as_csv(table)
        if not table.data_only:
            texts[f"tables/{table.name}.tex"] = document.as_latex(table)
    texts[_MARKDOWN] = document.as_markdown(title, blocks)
    texts[_PAGE] = document.as_page(title, blocks, pictures)
    return content | {name: text.encode(errors="replace") for name, text in texts.items()}


def _name_files(blocks: Iterable[Chart | Table]) -> None:
    """Give each a name of its own that any file system, shell and LaTeX takes as it is."""
    taken = set()
    for block in blocks:
        stem = re.sub("[^a-z0-9]+", "-", block.name.lower())[:80].strip("-")
        block.name, copies = stem, 1
        while block.name in taken:
            copies += 1
            block.name = f"{stem}-{copies}"
        taken.add(block.name)


def _check_folder(folder: Path, names: Iterable[str] = (_PAGE, _MARKDOWN)) -> set[str]:
    """Refuse a folder where `names` cannot be written harmlessly. Returns the last report's."""
    own = _own_files(folder)
    paths = {name: folder / name for name in names}
    for parent in {folder, *(path.parent for path in paths.values())}:
        existing = next(path for path in (parent, *parent.parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"{existing} is not a folder that can be written. {_MEND}")
    for name, path in paths.items():
        if os.path.lexists(path) and (name not in own or path.is_dir()):
            raise InputError(f"{path} is in the way, and no report wrote it. {_MEND}")
    return own


def _own_files(folder: Path) -> set[str]:
    index = folder / _INDEX
    if not os.path.lexists(index):
        return set()
    try:
        return {name for name in json.loads(index.read_bytes())["files"] if _OWN.fullmatch(name)}
    except (OSError, ValueError, TypeError, KeyError):
        raise InputError(f"{index} is not a report's list of its files. {_MEND}") from None


def _write(folder: Path, content: Mapping[str, bytes]) -> None:
    """Put this report in the place of the folder's last."""
    earlier = _check_folder(folder, content)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Listed before they are written, so that an interrupted report can be run again.
        _write_index(folder, earlier | set(content))
        for name in earlier:
            (folder / name).unlink(missing_ok=True)
        for name, data in content.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
        _write_index(folder, content)
    except OSError as error:
        raise InputError(f"cannot write a report in {folder}: {error.strerror}. {_MEND}") from None
    if any(name.startswith("figures/") for name in earlier):
        with suppress(OSError):  # Unless this report has none, it is not empty.
            (folder / "figures").rmdir()


def _write_index(folder: Path, names: Iterable[str]) -> None:
    index = {"format_version": files.FORMAT_VERSION, "files": sorted(names)}
    files.write_json(folder / _INDEX, index)
