"""Doing what is left of a study's runs. A failure is noted, and stops no other run."""

import logging
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError, RunError
from jaxsaerl.runs import launch
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.meta_testing import held_out, open_tester, shared_by
from jaxsaerl.runs.training import with_source
from jaxsaerl.settings import algorithms, own
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.fields import flatten
from jaxsaerl.studies.grid import Cell

_logger = logging.getLogger("jaxsaerl")


def _is_trained(out: Path, cell: Cell, seed: int) -> bool:
    return RunFolder(out / cell.folder(seed)).is_finished()


def is_finished(out: Path, cell: Cell, seed: int) -> bool:
    tests = (out / cell.folder(seed) / test.file for test in cell.tests)
    return _is_trained(out, cell, seed) and all(files.json_holds(x, "returns") for x in tests)


def _parts(cell: Cell) -> dict[str, Any]:
    return {name: value for name, value in cell.settings.items() if isinstance(value, own.Own)}


def try_cells(cells: Iterable[Cell]) -> None:
    """Raise for a part that cannot be made, or settings that do not fit their environment."""
    from jaxsaerl.envs.load import load
    from jaxsaerl.runs.training_job import class_of

    envs, tried = {}, set()
    for cell in cells:
        for name, part in _parts(cell).items():
            if name != "env" and part not in tried:
                own.part(name, part)
                tried.add(part)
        if "env" in cell.settings and not cell.source:  # Its network is not known before it runs.
            values = algorithms.checked(cell.algorithm, with_source(cell.algorithm, cell.settings))
            if (env := EnvSettings.pick(values)) not in envs:
                envs[env] = load(env)
            class_of(cell.algorithm).resolve(values, envs[env])


class Runner:
    def __init__(self, out: Path, how: launch.Launch) -> None:
        self._out, self._how = out, how
        self.failures: list[dict[str, str]] = []

    def _fail(self, cell: Cell, seeds: Iterable[int], error: Exception) -> None:
        expected = isinstance(error, InputError | RunError | OSError)
        message = str(error) if expected else f"{type(error).__name__}: {error}"
        folders = [str(self._out / cell.folder(seed)) for seed in seeds]
        _logger.error("%s failed: %s", ", ".join(folders), message, exc_info=not expected and error)
        self.failures += [{"folder": folder, "error": message} for folder in folders]

    def _source(self, cell: Cell, seed: int) -> dict[str, Path]:
        """The setting `start_from`, if the study gives one. That run is trained first."""
        if not cell.source:
            return {}
        if not _is_trained(self._out, cell.source, seed):
            self._train(cell.source, [seed])
        source = self._out / cell.source.folder(seed)
        if not _is_trained(self._out, cell.source, seed):
            raise RunError(f"it starts from {source}, which has not finished.")
        return {"start_from": source}

    def _train(self, cell: Cell, seeds: list[int]) -> None:
        folders = {seed: RunFolder(self._out / cell.folder(seed)) for seed in seeds}
        try:
            settings = with_source(cell.algorithm, cell.settings | self._source(cell, seeds[0]))
            if "env" in settings:
                settings = algorithms.checked(cell.algorithm, settings)
            failed = partial(self._fail, cell)
            launch.train_seeds(cell.algorithm, settings, folders, self._how, failed)
        except Exception as error:
            if len(seeds) == 1 or not any(folder.holds_run() for folder in folders.values()):
                return self._fail(cell, seeds, error)
            for seed in seeds:  # One damaged folder must not hold back the other seeds.
                self._train(cell, [seed])

    def _test(self, cell: Cell, seed: int) -> None:
        folder, testers = self._out / cell.folder(seed), {}
        for test in cell.tests:
            if not files.json_holds(path := folder / test.file, "returns"):
                _logger.info("testing %s", path)
                if (shared := shared_by(test.settings)) not in testers:
                    family = _parts(cell).get("tasks")
                    testers[shared] = open_tester(folder, family, test.settings, shared.test_tasks)
                path.parent.mkdir(exist_ok=True)
                files.write_json(path, held_out(testers[shared], test.settings))

    def run(self, cell: Cell, seeds: list[int]) -> None:
        untrained = [seed for seed in seeds if not _is_trained(self._out, cell, seed)]
        for together in filter(None, [[x] for x in untrained] if cell.source else [untrained]):
            self._train(cell, together)
        for seed in seeds:
            try:
                if _is_trained(self._out, cell, seed):
                    with launch.machine(self._how.settings):
                        self._test(cell, seed)
            except Exception as error:
                self._fail(cell, [seed], error)

    def baselines(self, cells: Iterable[Cell]) -> None:
        """Measure random and constant play once for each protocol."""
        from jaxsaerl.runs import baselines

        by_protocol: dict[str, list[tuple[Cell, int]]] = {}
        for cell in cells:
            if "env" in cell.settings:
                protocol = str(flatten(EnvSettings.pick(cell.settings).canonical()))
                done = [(cell, seed) for seed in cell.seeds if _is_trained(self._out, cell, seed)]
                by_protocol.setdefault(protocol, []).extend(done)
        for runs in filter(None, by_protocol.values()):
            folders = [self._out / cell.folder(seed) for cell, seed in runs]
            try:
                if not any(RunFolder(folder).floors.exists() for folder in folders):
                    baselines.measure(folders[0], _parts(runs[0][0]))
            except Exception as error:
                self._fail(runs[0][0], runs[0][1:], error)
