"""A whole study from one call: check it, run what is left, and report."""

import os
import re
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import filelock

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.runs import launch, progress
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings.fields import check, refuse_unknown
from jaxsaerl.settings.launch import LocalSettings
from jaxsaerl.settings.studies import Scale
from jaxsaerl.studies import grid, runner
from jaxsaerl.studies.document import Document

_DEFAULT_SCALE = "laptop"


def _share(part: Any) -> slice:
    """Runs are dealt out in turn, so that each part gets as many of the slow ones."""
    if part is None:
        return slice(None)
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(part).strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--part must be i/n with i from 1 to n, such as 1/4, not {part!r}.")
    return slice(int(match[1]) - 1, None, int(match[2]))


def _read(document: Document, scale: Any) -> tuple[Any, dict[str, Any], list[grid.Cell]]:
    """Every scale is checked, so that a mistake shows on a laptop and not on the cluster."""
    scales, scale = document.scales(), check("scale", Scale | None, scale)
    if scale is None and None not in scales:
        scale = _DEFAULT_SCALE if len(scales) > 1 else next(iter(scales))
    if scale not in scales:
        fix = "Leave out --scale" if None in scales else f"Use --scale {next(iter(scales))}"
        raise InputError(f"{document.path} has no [scales.{scale}]. {fix}.")
    cells = {name: grid.cells(document, table) for name, table in scales.items()}
    for name, table in scales.items():
        labels = dict.fromkeys(cell.label for cell in cells[name])
        with document.at("report"):
            if (label := table.get("report", {}).get("target_from")) not in (None, *labels):
                raise unknown("label", label, labels)
    return scale, scales[scale], cells[scale]


def _write_manifest(path: Path, about: Mapping[str, Any], cells: list[grid.Cell]) -> None:
    runs = [
        {"folder": str(cell.folder(seed)), "label": cell.label, "env": cell.task, "seed": seed}
        | {"tests": [{"label": test.label, "file": test.file} for test in cell.tests]}
        for cell in cells
        for seed in cell.seeds
    ]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.parent / ".study.lock"):  # All parts of a job array write it.
            files.write_json(path, {"format_version": files.FORMAT_VERSION, **about, "runs": runs})
    except OSError as error:
        raise InputError(
            f"cannot write a study in {path.parent}: {error.strerror}. Choose another --out."
        ) from None


def _run(out: Path, left: list[tuple[grid.Cell, list[int]]], how: launch.Launch) -> runner.Runner:
    import jax

    working = runner.Runner(out, how)
    for number, (cell, seeds) in enumerate(left, 1):
        progress.announce(f"[{number}/{len(left)}] {cell.label} on {cell.task}")
        working.run(cell, seeds)
        jax.clear_caches()  # Or the programs of a long study would fill the memory.
    return working


def study(
    name: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    scale: str | None = None,
    part: str | None = None,
    dry_run: bool = False,
    callback: launch.Callback | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Run a grid of algorithms, settings, environments and seeds, and then report on it.

    Finished runs are skipped and broken ones resumed, so the same call can be repeated.

    Args:
        name: A built-in study, or a TOML file.
        out: The study's folder, by default runs/NAME. Studies may share one, and their equal runs.
        scale: "smoke", "laptop" (the default) or "paper", for a study that has scales.
        part: "i/n" does the i-th of n shares of the runs, counted from 1, and writes no report.
        dry_run: Only check the study and list its runs.
        callback: As in `train`.
        **options: `device`, `devices`, `seeds_at_once` or `tensorboard`.

    Returns:
        `runs` (each one's `folder`, `label`, `algorithm`, `env`, `seed`, `frames`, `settings`,
        `tests` and `finished`), their `frames` in all, the `failures` (each a `folder` and an
        `error`), and the path of the `report` or None.

    Raises:
        InputError: The study is wrong. Nothing has been written.
    """
    refuse_unknown(options, LocalSettings)
    how, share, document = launch.Launch.take(options, callback), _share(part), Document.find(name)
    scale, table, cells = _read(document, scale)
    folder = RunFolder(f"runs/{document.name}" if out is None else out).path
    own = [(index, seed) for index, cell in enumerate(cells) for seed in cell.seeds][share]
    left: dict[int, list[int]] = {}
    for index, seed in own:
        if not runner.is_finished(folder, cells[index], seed):
            left.setdefault(index, []).append(seed)
    result: dict[str, Any] = {"folder": str(folder), "scale": scale, "failures": [], "report": None}
    with nullcontext() if dry_run else launch.machine(how.settings), document.at(""):
        runner.try_cells(cells[index] for index in left)
    if not dry_run:
        if RunFolder(folder).holds_run():
            raise InputError(f"{folder} holds a single run. Choose another --out.")
        title = "-".join(filter(None, [document.name, scale]))
        manifest, reporting = folder / f"study-{title}.json", table.get("report", {})
        about = {"name": title, "title": table.get("title", document.name), "scale": scale}
        _write_manifest(
            manifest, about | {"note": table.get("note", ""), "report": reporting}, cells
        )
        with progress.silenced(how.settings.quiet):
            working = _run(folder, [(cells[index], seeds) for index, seeds in left.items()], how)
        result["failures"] = working.failures
        if part is None and any(runner.is_finished(folder, cells[i], seed) for i, seed in own):
            from jaxsaerl.reports.report import report

            working.baselines(cells if reporting.get("floors", True) else ())
            result["report"] = str(report(manifest, out=folder / f"report-{title}")["page"])
    runs = [_described(folder, cells[index], seed) for index, seed in own]
    return result | {"runs": runs, "frames": sum(run["frames"] for run in runs)}


def _described(out: Path, cell: grid.Cell, seed: int) -> dict[str, Any]:
    return {
        "folder": str(out / cell.folder(seed)),
        "label": cell.label,
        "algorithm": cell.algorithm,
        "env": cell.task,
        "seed": seed,
        "frames": cell.frames,
        "settings": {k: v for k, v in cell.settings.items() if k not in ("env", "tasks")},
        "tests": [test.label for test in cell.tests],
        "finished": runner.is_finished(out, cell, seed),
    }
