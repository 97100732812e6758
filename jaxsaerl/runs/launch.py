"""Starting and resuming runs of any kind: one seed or many, on one process or many."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from itertools import cycle
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.runs import job
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings import own
from jaxsaerl.settings.fields import Frames, check, flag, names, refuse_unknown
from jaxsaerl.settings.parts import refuse_unread
from jaxsaerl.settings.run import LaunchSettings, parse_seeds

if TYPE_CHECKING:
    from jaxsaerl.algorithms.base import Algorithm
    from jaxsaerl.runs.loop import Run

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

    def check(self, algorithm: str, several_seeds: bool = False) -> None:
        if _spreads(algorithm):
            return
        if self.settings.distributed or ((self.settings.devices or 1) > 1 and not several_seeds):
            raise InputError(
                f"{algorithm} runs on one device for each seed. Leave out --distributed, and give "
                "--devices only with --seeds."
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


def _locked_run(stack: ExitStack, seed: _Seed, launch: Launch, device: Any) -> "Run":
    from jaxsaerl.runs import loop, progress

    folder, saved, config = seed
    stack.enter_context(folder.locked())
    if (folder.read_config() if folder.holds_run() else None) != saved:
        raise InputError(f"another process has just written {folder.path}. Try again.")
    if saved is None:
        files.write_json(folder.config, config)
    settings, changed = config["settings"], config if saved and config != saved else None
    listeners = progress.listeners(
        stack, folder, settings["seed"], launch.settings.tensorboard, launch.callback
    )
    return loop.Run(folder, loop.Plan.of(settings), settings["seed"], listeners, changed, device)


def _saved_config(
    folder: RunFolder, algorithm: str, resume: bool, launch: Launch
) -> dict[str, Any] | None:
    if not folder.holds_run():
        return None
    if not resume:
        raise InputError(
            f"{folder.path} already holds a run. Continue it with `jaxsaerl resume` or "
            "--resume-if-exists, or choose another --out."
        )
    saved = folder.read_config()
    if saved["algorithm"] != algorithm and not launch.resuming:
        raise InputError(f"{folder.path} holds a {saved['algorithm']} run. {job.ADVICE}")
    return saved


def _prepare(algorithm: str, settings: Mapping[str, Any], saved_chunk: int | None) -> "Algorithm":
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


def _homes(algorithm: str, seeds: int, settings: LaunchSettings) -> list[Any]:
    """The devices that each take seeds of their own. With none, every seed spreads over all of
    them, which gains less: each device then repeats the updates, and waits for the others."""
    from jaxsaerl.runtime import hardware

    together = 1 if settings.distributed else min(seeds, settings.seeds_at_once or seeds)
    devices = hardware.devices()
    return [] if _spreads(algorithm) and together < len(devices) else devices[:together]


def train_seeds(
    algorithm: str,
    settings: Mapping[str, Any],
    folders: Mapping[int, RunFolder],
    resume: bool,
    launch: Launch,
    failed: Callable[[list[int], Exception], None] | None = None,
) -> list[dict[str, Any]]:
    """Start or continue each seed's run. Those that fail may go to `failed`, and stop no other."""
    from jaxsaerl.runs import loop, teamwork
    from jaxsaerl.runtime import hardware

    saved = {
        seed: _saved_config(folder, algorithm, resume, launch) for seed, folder in folders.items()
    }
    before: Any = next((config["settings"] for config in saved.values() if config), {})
    first = {k: before[k] for k in _SET_ONCE if k in before and settings.get(k) is None}
    homes = _homes(algorithm, len(folders), launch.settings)
    with (
        hardware.at_most(1 if homes else None),
        closing(_prepare(algorithm, {**settings, **first}, before.get("chunk"))) as made,
    ):
        source = cache(partial(job.read_source, made))
        if not all(saved.values()):
            source()  # To find a fault in it before any writing.
        if not own.is_own(algorithm):
            refuse_unread(made.settings, launch.given)
        seeds = []
        for seed, folder in folders.items():
            values, old = made.settings | {"seed": seed}, saved[seed]
            if old:
                config = job.continued_config(folder, old, values, made.protocol, launch.resuming)
            else:
                config = job.new_config(algorithm, values, made.protocol)
            seeds.append(_Seed(folder, old, config))
        size = launch.settings.seeds_at_once or job.seeds_at_once(made, len(homes) or 1)
        size, summaries = 1 if launch.settings.distributed else size, []
        for at in range(0, len(seeds), size):
            try:
                with ExitStack() as stack:
                    devices = cycle(homes if len(homes) > 1 else [None])
                    group = seeds[at : at + size]
                    runs = [_locked_run(stack, seed, launch, next(devices)) for seed in group]
                    summaries += loop.run(teamwork.led(made, algorithm), runs, source)
            except Exception as error:
                if failed is None:
                    raise
                failed(list(folders)[at : at + size], error)
        return summaries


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
    launch.check(algorithm, several_seeds=seeds is not None)
    stem = "runs/" + "-".join(
        files.safe_name(x.removeprefix(own.CUSTOM)) for x in (algorithm, name)
    )
    if seeds is None:
        seed = settings["seed"]
        top = RunFolder(f"{stem}-seed{seed}" if out is None else out)
        folders = {seed: top}
    else:
        top = RunFolder(stem if out is None else out)
        folders = {seed: RunFolder(top.path / f"seed{seed}") for seed in parse_seeds(seeds)}

    with machine(launch.settings):
        from jaxsaerl.runs import teamwork

        if teamwork.follows():
            return teamwork.follow(settings)
        with teamwork.leading() as shared:
            if seeds is not None and top.holds_run():
                raise InputError(
                    f"{top.path} holds a single run. Choose another --out for --seeds."
                )
            runs = train_seeds(algorithm, settings, folders, resume_if_exists, launch)
            return shared(runs[0] if seeds is None else {"folder": str(top.path), "runs": runs})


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
        **options: Your own `algorithm`, `env`, `network`, `optimizer`, `embedding`, `surrogate` or
            `tasks` again, if the run has any, and the other options of `jaxsaerl resume --help`.

    Returns:
        The content of summary.json, and `folder`.
    """
    parts = {name: options.pop(name) for name in own.OWN_SETTINGS if name in options}
    custom = own.algorithm(options.pop("algorithm", None))
    free = {name: options.pop(name) for name in job.FREE if name in options}
    refuse_unknown(options, LaunchSettings)
    run, launch = RunFolder(folder), Launch.take(options, callback)._replace(resuming=True)

    def read() -> tuple[str, dict[str, Any]]:
        saved = run.read_config()
        launch.check(saved["algorithm"])
        settings = own.supply(saved["settings"], parts) | free | {"max_seconds": max_seconds}
        budgets = {"frames": frames, "iterations": iterations}
        algorithm = saved["algorithm"]
        if custom:
            algorithm = own.supply(saved, {"algorithm": custom})["algorithm"]
        return algorithm, _extended(run, settings, budgets)

    if not launch.settings.distributed:
        read()  # A mistake need not wait for JAX.
    with machine(launch.settings):
        from jaxsaerl.runs import teamwork

        if teamwork.follows():
            return teamwork.follow(parts | free)
        with teamwork.leading() as shared:
            algorithm, settings = read()
            folders = {settings.get("seed", 0): run}
            return shared(train_seeds(algorithm, settings, folders, True, launch)[0])
