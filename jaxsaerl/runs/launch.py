"""Starting and resuming runs of any kind: one seed or many, on one process or many."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from types import MappingProxyType
from typing import Any, NamedTuple

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.runs import job
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings import own, unread
from jaxsaerl.settings.fields import Frames, check, flag, names, refuse_unknown
from jaxsaerl.settings.launch import LaunchSettings, parse_seeds

Callback = Callable[[dict[str, Any]], Any]
Place = str | os.PathLike[str]
# These follow from the first budget, the first machine and the first release.
_SET_ONCE = ("schedule_frames", "base_iterations", "chunk", "env_format")
_logger = logging.getLogger("jaxsaerl")


def _spreads(algorithm: str) -> bool:
    """Whether it shares its work among devices and processes."""
    return algorithm != "goal-search" and job.kind_of(algorithm) in ("evolution", "meta")


class Launch(NamedTuple):
    """What one invocation adds to a run's settings."""

    settings: LaunchSettings
    callback: Callback | None = None
    given: Mapping[str, Any] = MappingProxyType({})
    """The settings that the user named."""
    resuming: bool = False
    """Whether this is `resume`, whose budget and own parts replace the saved ones."""

    @classmethod
    def take(cls, given: dict[str, Any], callback: Callback | None) -> "Launch":
        """Remove its own options from `given`."""
        if callback is not None and not callable(callback):
            raise InputError(
                f"callback must be a function of one line of the log, not {callback!r}."
            )
        options = {name: given.pop(name) for name in names(LaunchSettings) if name in given}
        return cls(LaunchSettings(**options), callback, dict(given))

    def check(self, algorithm: str) -> None:
        if _spreads(algorithm):
            return
        if self.settings.distributed or (self.settings.devices or 1) > 1:
            raise InputError(
                f"{algorithm} runs on one device. Leave out --distributed and --devices."
            )


class _Seed(NamedTuple):
    folder: RunFolder
    saved: dict[str, Any] | None
    """The config.json that the folder had."""
    config: dict[str, Any]


@contextmanager
def machine(settings: LaunchSettings) -> Iterator[None]:
    from jaxsaerl.runs.progress import silenced
    from jaxsaerl.runtime import compilation, hardware, hosts

    with hosts.joined(settings), hardware.using(settings), silenced(settings.quiet):
        compilation.enable_cache()
        yield


def _train_group(made: job.Job, group: list[_Seed], launch: Launch) -> list[dict[str, Any]]:
    from jaxsaerl.runs import loop, progress, teamwork

    with ExitStack() as stack:
        runs = []
        for folder, saved, config in group:
            stack.enter_context(folder.locked())
            if (folder.read_config() if folder.holds_run() else None) != saved:
                raise InputError(f"another process has just written {folder.path}. Try again.")
            if saved is None:
                files.write_json(folder.config, config)
            settings, changed = config["settings"], config if saved and config != saved else None
            driver = teamwork.leading(made.driver.for_seed(settings["seed"]), config)
            listeners = progress.listeners(
                stack, folder, settings["seed"], launch.settings.tensorboard, launch.callback
            )
            runs.append(loop.Run(driver, folder, loop.Plan.of(settings), listeners, changed))
        summaries = loop.run(*runs)
    return [s | {"folder": str(seed.folder.path)} for s, seed in zip(summaries, group, strict=True)]


def _saved_config(folder: RunFolder, algorithm: str, resume: bool) -> dict[str, Any] | None:
    if not folder.holds_run():
        return None
    if not resume:
        raise InputError(
            f"{folder.path} already holds a run. Continue it with `jaxsaerl resume` or "
            "--resume-if-exists, or choose another --out."
        )
    saved = folder.read_config()
    if saved["algorithm"] != algorithm:
        raise InputError(f"{folder.path} holds a {saved['algorithm']} run. {job.ADVICE}")
    return saved


def _prepare(algorithm: str, settings: Mapping[str, Any], saved_chunk: int | None) -> job.Job:
    """A run keeps its chunk, and so its rounding, unless this device is too small for that."""
    from jaxsaerl.runtime.memory import TooLargeError

    try:
        return job.prepare(algorithm, settings)
    except TooLargeError:
        if saved_chunk is None or settings.get("chunk") != saved_chunk:
            raise
    made = job.prepare(algorithm, {**settings, "chunk": None})
    _logger.warning(
        "--chunk %d does not fit here, so it is now %d.", saved_chunk, made.settings["chunk"]
    )
    return made


def _train(
    algorithm: str,
    settings: Mapping[str, Any],
    folders: Mapping[int, RunFolder],
    resume: bool,
    launch: Launch,
    failed: Callable[[list[int], Exception], None] | None = None,
) -> list[dict[str, Any]]:
    from jaxsaerl.runtime import hardware

    saved = {seed: _saved_config(folder, algorithm, resume) for seed, folder in folders.items()}
    before: Any = next((config["settings"] for config in saved.values() if config), {})
    first = {k: before[k] for k in _SET_ONCE if k in before and settings.get(k) is None}
    with (
        hardware.at_most(None if _spreads(algorithm) else 1),
        closing(_prepare(algorithm, {**settings, **first}, before.get("chunk"))) as made,
    ):
        if not all(saved.values()):
            made.check_source()
        unread.refuse(made.settings, launch.given)
        seeds = []
        for seed, folder in folders.items():
            values, old = made.settings | {"seed": seed}, saved[seed]
            if old:
                seeds.append(
                    _Seed(
                        folder,
                        old,
                        job.continued_config(folder, old, values, made.protocol, launch.resuming),
                    )
                )
            else:
                seeds.append(_Seed(folder, old, job.new_config(algorithm, values, made.protocol)))
        size = (
            1
            if launch.settings.distributed
            else launch.settings.seeds_at_once or made.seeds_at_once
        )
        summaries = []
        for start in range(0, len(seeds), size):
            try:
                summaries += _train_group(made, seeds[start : start + size], launch)
            except Exception as error:
                if failed is None:
                    raise
                failed(list(folders)[start : start + size], error)
        return summaries


def train_seeds(
    algorithm: str,
    settings: Mapping[str, Any],
    folders: Mapping[int, RunFolder],
    launch: Launch,
    failed: Callable[[list[int], Exception], None],
) -> None:
    """Start or continue each seed's run. Those that fail go to `failed`, and stop no other."""
    with machine(launch.settings):
        _train(algorithm, settings, folders, True, launch, failed)


def _on_all_processes(launch: Launch, parts: Mapping[str, Any], lead: Callable[[], Any]) -> Any:
    """What `lead` returns. Only the first process calls it, and only that one touches a folder."""
    with machine(launch.settings):
        from jaxsaerl.runs import teamwork

        return teamwork.share(lead, parts)


def start(
    algorithm: str,
    settings: Mapping[str, Any],
    name: str,
    out: Place | None,
    seeds: Any,
    resume_if_exists: bool,
    launch: Launch,
) -> dict[str, Any]:
    """Check a run, and only then make its folder and train it. `name` is that of its task."""
    launch.check(algorithm)
    stem = f"runs/{algorithm}-{files.safe_name(name.removeprefix(own.CUSTOM))}"
    if seeds is None:
        seed = settings["seed"]
        top = RunFolder(f"{stem}-seed{seed}" if out is None else out)
        folders = {seed: top}
    else:
        top = RunFolder(stem if out is None else out)
        folders = {seed: RunFolder(top.path / f"seed{seed}") for seed in parse_seeds(seeds)}

    def lead() -> dict[str, Any]:
        if seeds is not None and top.holds_run():
            raise InputError(f"{top.path} holds a single run. Choose another --out for --seeds.")
        runs = _train(algorithm, settings, folders, resume_if_exists, launch)
        return runs[0] if seeds is None else {"folder": str(top.path), "runs": runs}

    return _on_all_processes(launch, settings, lead)


def _extended(folder: RunFolder, settings: Mapping[str, Any], budgets: Mapping[str, Any]) -> Any:
    settings = dict(settings)
    for name, other in (job.BUDGETS, job.BUDGETS[::-1]):
        if budgets[name] is None:
            continue
        if name not in settings:
            raise InputError(f"{folder.path} counts {other}. Use {flag(other)}, not {flag(name)}.")
        budget, before = check(name, Frames, budgets[name]), check(name, Frames, settings[name])
        if budget < before and budget <= (used := folder.used(name)):
            raise InputError(
                f"{flag(name)} is the budget in all, and {folder.path} has already used {used:,}. "
                "Give more than that, or leave it out."
            )
        settings[name] = budget
    return settings


def resume(
    folder: Place,
    *,
    frames: int | float | str | None = None,
    iterations: int | None = None,
    max_seconds: float | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Continue a run from its newest usable checkpoint, as if it had never stopped.

    Args:
        folder: The run's folder.
        frames: Another budget in all, for a run that counts frames.
        iterations: Another budget in all, for a run that counts iterations.
        max_seconds: Stop again after this much more training time.
        callback: As in `train`.
        **options: Your own `env`, `network`, `embedding`, `surrogate` or `tasks` again, if the run
            has any, and the other options of `jaxsaerl resume --help`.

    Returns:
        The content of summary.json, and `folder`.
    """
    parts = {name: options.pop(name) for name in own.OWN_SETTINGS if name in options}
    free = {name: options.pop(name) for name in job.FREE if name in options}
    refuse_unknown(options, LaunchSettings)
    run, launch = RunFolder(folder), Launch.take(options, callback)._replace(resuming=True)

    def read() -> tuple[str, dict[str, Any]]:
        saved = run.read_config()
        launch.check(saved["algorithm"])
        settings = own.supply(saved["settings"], parts) | free | {"max_seconds": max_seconds}
        budgets = {"frames": frames, "iterations": iterations}
        return saved["algorithm"], _extended(run, settings, budgets)

    def lead() -> dict[str, Any]:
        algorithm, settings = read()
        return _train(algorithm, settings, {settings.get("seed", 0): run}, True, launch)[0]

    if not launch.settings.distributed:
        read()  # A mistake need not wait for JAX.
    return _on_all_processes(launch, parts | free, lead)
