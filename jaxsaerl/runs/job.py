"""From a run's settings to its algorithm, and the config.json that describes it."""

import logging
import platform
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING, Any

from jaxsaerl import __version__
from jaxsaerl.algorithms import class_of
from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings import meta, own
from jaxsaerl.settings.algorithms import ALGORITHMS
from jaxsaerl.settings.fields import Frames, check, flag
from jaxsaerl.settings.own import is_own

if TYPE_CHECKING:
    from jaxsaerl.algorithms.base import Algorithm, Source

_PACKAGES = ("jax", "jaxlib", "numpy", "flax", "optax", "evosax", "envpool", "gymnax", "brax")
BUDGETS = ("frames", "iterations")
# These change no result, so a repeated command may change them.
FREE = ("max_seconds", "checkpoint_seconds", "threads", "workers", "step_timeout", "stop_at")
ADVICE = "Repeat the first command, use `jaxsaerl resume`, or choose another --out."
# A run on EnvPool keeps about this many cores busy.
_CORES_A_SEED = 6
_logger = logging.getLogger("jaxsaerl")


def kind_of(algorithm: str) -> str:
    if is_own(algorithm):
        return "custom"
    if algorithm in meta.ALGORITHMS:
        return "meta"
    if algorithm not in ALGORITHMS:
        raise unknown("algorithm", algorithm, [*ALGORITHMS, *meta.ALGORITHMS])
    return ALGORITHMS[algorithm].kind


def prepare(algorithm: str, settings: Mapping[str, Any]) -> "Algorithm":
    """A config.json can name no code but that of the table of algorithms."""
    settings = dict(settings)
    task = settings.pop("tasks" if kind_of(algorithm) == "meta" else "env")
    if not is_own(algorithm):
        return class_of(algorithm, settings)(task, **settings)
    from jaxsaerl.algorithms.base import Algorithm
    from jaxsaerl.algorithms.custom import Custom

    factory = own.part("algorithm", algorithm)
    is_subclass = isinstance(factory, type) and issubclass(factory, Algorithm)
    made = factory(task, **settings) if is_subclass else Custom(factory, task, **settings)
    for name in made.settings.keys() & {"iterations", "tasks"}:
        made.close()
        raise InputError(f"{name!r} marks a run of meta-training. Give your setting another name.")
    return made


def read_source(algorithm: Any) -> "Source | None":
    """The policy of --start-from, as the algorithm takes it."""
    if not (path := algorithm.settings.get("start_from")):
        return None
    folder = RunFolder(path)
    if "tasks" in algorithm.settings:
        from jaxsaerl.meta.models import open_models

        _refuse_other_observations(folder, algorithm.tasks)
        models = open_models(folder.read_policy(), algorithm.family, path)
        return algorithm.first_models(models, path), None
    from jaxsaerl.algorithms.base import Algorithm

    if type(algorithm).start_from is Algorithm.start_from:
        raise InputError("this algorithm cannot start from another run. Leave out --start-from.")
    saved = folder.read_policy()
    try:
        return algorithm.policy.load(saved)
    except InputError as error:
        raise InputError(f"--start-from {path}: {error}") from None


def _refuse_other_observations(folder: RunFolder, tasks: meta.TaskSettings) -> None:
    source, path = meta.TaskSettings.pick(folder.read_meta_config()["settings"]), folder.path
    scale = source.velocity_scale
    if scale and tasks.velocity_scale not in (None, scale):
        raise InputError(f"{path} observes other velocities. Add --velocity-scale {scale:g}.")
    # Its weights on the position are still random, and would meet the largest of the inputs.
    if source.hide_position and tasks.physics and not tasks.hide_position:
        raise InputError(f"{path} has never observed its position. Add --hide-position.")


def seeds_at_once(algorithm: "Algorithm", devices: int) -> int:
    """How many this machine trains best together, where so many devices each take their own."""
    from jaxsaerl.runtime import hardware, memory

    fitting = max(1, int(0.5 / algorithm.memory_share))
    if "tasks" in algorithm.settings:
        return devices
    if not algorithm.compiled:
        cores = algorithm.settings["threads"] or memory.usable_cores()
        return min(devices * fitting, max(devices, cores // _CORES_A_SEED))
    # On a CPU, one at a time keeps each seed bit for bit what it is alone.
    return devices * (1 if hardware.on_cpu() else fitting)


@cache
def _versions() -> dict[str, str]:
    found = {"jaxsaerl": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        found[name] = next((d.version for d in metadata.distributions(name=name)), "not installed")
    return found


def new_config(algorithm: str, settings: dict[str, Any], protocol: Any) -> dict[str, Any]:
    from jaxsaerl.runtime import hardware, hosts

    first, count = hardware.devices()[0], len(hardware.devices())
    device = {"platform": first.platform, "kind": first.device_kind}
    return {
        "format_version": files.FORMAT_VERSION,
        "kind": kind_of(algorithm),
        "algorithm": algorithm,
        "settings": settings,
        "protocol": protocol,
        "versions": _versions(),
        "device": device | {"count": count, "processes": hosts.count()},
    }


def continued_config(
    folder: RunFolder,
    saved: dict[str, Any],
    settings: dict[str, Any],
    protocol: dict[str, Any],
    resuming: bool,
) -> dict[str, Any]:
    """`saved`, for a run that goes on with `settings`. A command that is repeated keeps the
    larger of the two budgets, so that it does not undo `resume --frames`."""
    before, settings = saved["settings"], dict(settings)
    for name, value in settings.items():
        if resuming and (name in BUDGETS or is_own(value)):
            continue
        if name in BUDGETS:
            settings[name] = max(value, check(name, Frames, before.get(name)))
        elif name not in (*FREE, "chunk") and before.get(name, value) != value:
            raise InputError(
                f"{folder.path} holds a run with {flag(name)} {before[name]}, not {value}. {ADVICE}"
            )
    changed = [name for name, now in _versions().items() if saved["versions"].get(name) != now]
    if changed:
        _logger.warning(
            "This run began with other versions of %s, so it may not repeat exactly.",
            ", ".join(changed),
        )
    arguments = [x.get("arguments") for x in (saved.get("protocol") or {}, protocol)]
    if None not in arguments and arguments[0] != files.plain(arguments[1]):
        _logger.warning("This run's environment had %s, and now has %s.", *arguments)
        saved = {**saved, "protocol": files.plain(protocol)}
    return {**saved, "settings": settings}
