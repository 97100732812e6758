"""A whole study from one call: check it, run what is left, and report."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError, RunError, unknown
from jaxsaerl.runs import launch, progress
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.meta_testing import held_out, open_tester, shared_by
from jaxsaerl.runs.training import with_source
from jaxsaerl.settings import algorithms
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.fields import check, refuse_unknown
from jaxsaerl.settings.run import LocalSettings
from jaxsaerl.studies import grid
from jaxsaerl.studies.grid import Cell, Scale, StudyFile

if TYPE_CHECKING:
    from jaxsaerl.studies.folders import CellFolder

_DEFAULT_SCALE = "laptop"
_logger = logging.getLogger("jaxsaerl")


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
        scale: "smoke", "laptop" (the default), "overnight" or "paper", for a study that has scales.
        part: "i/n" does the i-th of n shares of the runs, counted from 1, and writes no report.
        dry_run: Only check the study and list its runs.
        callback: As in `train`.
        **options: `device`, `devices`, `seeds_at_once`, `tensorboard` or `quiet`.

    Returns:
        `runs` (each one's `folder`, `label`, `algorithm`, `env`, `seed`, `frames`, `settings`,
        `tests` and `finished`), their `frames` in all, the `failures` (each a `folder` and an
        `error`), and the path of the `report` or None.

    Raises:
        InputError: The study is wrong. Nothing has been written.
    """
    refuse_unknown(options, LocalSettings)
    how, share, file = launch.Launch.take(options, callback), _share(part), StudyFile.find(name)
    scale, table, cells = _read(file, scale)
    top = RunFolder(f"runs/{file.name}" if out is None else out)
    chosen = [(cell, seed) for cell in cells for seed in cell.seeds][share]
    title, reporting = "-".join(filter(None, [file.name, scale])), table.get("report", {})
    manifest, page = top.path / f"study-{title}.json", None

    from jaxsaerl.studies.folders import locate

    with nullcontext() if dry_run else launch.machine(how.settings):
        runner = _Runner(locate(file, cells, top.path), how)
        if not dry_run:
            if top.holds_run():
                raise InputError(f"{top.path} holds a single run. Choose another --out.")
            about = {"name": title, "title": table.get("title", file.name), "scale": scale}
            about |= {"note": table.get("note", ""), "report": reporting}
            _write_manifest(manifest, about, runner.folders)
            runner.finish(chosen)
        runs = [_described(cell, runner.folders[cell], seed) for cell, seed in chosen]
        if not dry_run and part is None and any(run["finished"] for run in runs):
            from jaxsaerl.reports import report

            if reporting.get("floors", True):
                runner.measure_baselines()
            page = report(manifest, out=top.path / f"report-{title}")["page"]
    return {
        "folder": str(top.path),
        "scale": scale,
        "failures": runner.failures,
        "report": page,
        "runs": runs,
        "frames": sum(run["frames"] for run in runs),
    }


def _share(part: Any) -> slice:
    """Runs are dealt out in turn, so that each part gets as many of the slow ones."""
    if part is None:
        return slice(None)
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(part).strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--part must be i/n with i from 1 to n, such as 1/4, not {part!r}.")
    return slice(int(match[1]) - 1, None, int(match[2]))


def _read(file: StudyFile, scale: Any) -> tuple[Any, dict[str, Any], list[Cell]]:
    """Every scale is checked, so that a mistake shows on a laptop and not on the cluster."""
    scales, scale = file.scales(), check("scale", Scale | None, scale)
    if scale is None and None not in scales:
        scale = _DEFAULT_SCALE if len(scales) > 1 else next(iter(scales))
    if scale not in scales:
        fix = "Leave out --scale" if None in scales else f"Use --scale {next(iter(scales))}"
        raise InputError(f"{file.path} has no [scales.{scale}]. {fix}.")
    cells = {name: grid.cells(file, table) for name, table in scales.items()}
    for name, table in scales.items():
        labels = dict.fromkeys(cell.label for cell in cells[name])
        with file.at("report"):
            if (label := table.get("report", {}).get("target_from")) not in (None, *labels):
                raise unknown("label", label, labels)
    return scale, scales[scale], cells[scale]


def _write_manifest(
    path: Path, about: Mapping[str, Any], folders: Mapping[Cell, "CellFolder"]
) -> None:
    runs = [
        {
            "folder": folder.run(seed).path.relative_to(path.parent).as_posix(),
            "label": cell.label,
            "env": cell.task,
            "seed": seed,
            "tests": [
                {"label": label, "file": file}
                for (label, _), file in zip(cell.tests, folder.tests, strict=True)
            ],
        }
        for cell, folder in folders.items()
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


def _described(cell: Cell, folder: "CellFolder", seed: int) -> dict[str, Any]:
    return {
        "folder": str(folder.run(seed).path),
        "label": cell.label,
        "algorithm": cell.algorithm,
        "env": cell.task,
        "seed": seed,
        "frames": cell.frames,
        "settings": {k: v for k, v in cell.settings.items() if k not in ("env", "tasks")},
        "tests": [label for label, _ in cell.tests],
        "finished": folder.is_finished(seed),
    }


class _Runner:
    """Does what is left of the runs. A failure is noted, and stops no other run."""

    def __init__(self, folders: Mapping[Cell, "CellFolder"], how: launch.Launch) -> None:
        self.folders, self._how = folders, how
        self.failures: list[dict[str, str]] = []

    def finish(self, runs: Iterable[tuple[Cell, int]]) -> None:
        import jax

        left = defaultdict(list)
        for cell, seed in runs:
            if not self.folders[cell].is_finished(seed):
                left[cell].append(seed)
        for number, (cell, seeds) in enumerate(left.items(), 1):
            progress.announce(f"[{number}/{len(left)}] {cell.label} on {cell.task}")
            for together in [[seed] for seed in seeds] if cell.source else [seeds]:
                self._train(cell, together)
            for seed in self._trained(cell, seeds):
                try:
                    self._test(cell, seed)
                except Exception as error:
                    self._fail(cell, [seed], error)
            jax.clear_caches()  # Or the programs of a long study would fill the memory.

    def measure_baselines(self) -> None:
        """Random and constant play, once for each protocol."""
        from jaxsaerl.runs import baselines

        by_protocol = defaultdict(list)
        for cell in (cell for cell in self.folders if "env" in cell.settings):
            for seed in self._trained(cell, cell.seeds):
                by_protocol[EnvSettings.pick(cell.settings).canonical()].append((cell, seed))
        for runs in by_protocol.values():
            if not any(self.folders[cell].run(seed).floors.exists() for cell, seed in runs):
                cell, seed = runs[0]
                try:
                    baselines.measure(self.folders[cell].run(seed).path, cell.parts)
                except Exception as error:
                    self._fail(cell, [seed], error)

    def _trained(self, cell: Cell, seeds: Iterable[int]) -> list[int]:
        return [seed for seed in seeds if self.folders[cell].run(seed).is_finished()]

    def _fail(self, cell: Cell, seeds: Iterable[int], error: Exception) -> None:
        expected = isinstance(error, InputError | RunError | OSError)
        message = str(error) if expected else f"{type(error).__name__}: {error}"
        folders = [str(self.folders[cell].run(seed).path) for seed in seeds]
        _logger.error("%s failed: %s", ", ".join(folders), message, exc_info=not expected and error)
        self.failures += [{"folder": folder, "error": message} for folder in folders]

    def _source(self, cell: Cell, seed: int) -> dict[str, Path]:
        """The setting `start_from`, if the study gives one. That run is trained first."""
        if not cell.source:
            return {}
        self._train(cell.source, [seed])
        source = self.folders[cell.source].run(seed)
        if not source.is_finished():
            raise RunError(f"it starts from {source.path}, which has not finished.")
        return {"start_from": source.path}

    def _train(self, cell: Cell, seeds: list[int]) -> None:
        runs = {seed: self.folders[cell].run(seed) for seed in seeds}
        runs = {seed: run for seed, run in runs.items() if not run.is_finished()}
        if not runs:
            return
        try:
            settings = with_source(cell.algorithm, cell.settings | self._source(cell, seeds[0]))
            if "env" in settings:
                settings = algorithms.checked(cell.algorithm, settings)
            with launch.machine(self._how.settings):
                failed = partial(self._fail, cell)
                launch.train_seeds(cell.algorithm, settings, runs, True, self._how, failed)
        except Exception as error:
            if len(runs) == 1 or not any(run.holds_run() for run in runs.values()):
                return self._fail(cell, runs, error)
            for seed in runs:  # One damaged folder must not hold back the other seeds.
                self._train(cell, [seed])

    def _test(self, cell: Cell, seed: int) -> None:
        folder, testers = self.folders[cell].run(seed).path, {}
        for (_, test), file in zip(cell.tests, self.folders[cell].tests, strict=True):
            if not files.json_holds(path := folder / file, "returns"):
                if (shared := shared_by(test)) not in testers:
                    family = cell.parts.get("tasks")
                    testers[shared] = open_tester(folder, family, test, test.test_tasks)
                path.parent.mkdir(exist_ok=True)
                files.write_json(path, held_out(testers[shared], test))
