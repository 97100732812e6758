"""A checked run, and the config.json that describes it."""

import logging
import platform
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxsaerl import __version__
from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings import meta
from jaxsaerl.settings.algorithms import ALGORITHMS
from jaxsaerl.settings.fields import Frames, check, flag
from jaxsaerl.settings.own import is_own

if TYPE_CHECKING:
    from jaxsaerl.runs.driver import Driver

_PACKAGES = ("jax", "jaxlib", "numpy", "flax", "optax", "evosax", "envpool", "gymnax", "brax")
BUDGETS = ("frames", "iterations")
# These change no result, so a repeated command may change them.
FREE = ("max_seconds", "checkpoint_seconds", "threads", "workers", "step_timeout", "stop_at")
ADVICE = "Repeat the first command, use `jaxsaerl resume`, or choose another --out."
_logger = logging.getLogger("jaxsaerl")


class Job(NamedTuple):
    """A run that is ready to start."""

    settings: dict[str, Any]
    """Every setting, resolved, as JSON. `prepare` makes the same job from these again."""
    protocol: dict[str, Any]
    driver: "Driver"
    seeds_at_once: int = 1
    """How many seeds this machine trains best together."""
    check_source: Callable[[], Any] = lambda: None
    """Reads the run that this one starts from, to find a fault in it before any writing."""
    close_env: Callable[[], None] = lambda: None

    def close(self) -> None:
        self.driver.close()
        self.close_env()


def kind_of(algorithm: str) -> str:
    if algorithm in meta.ALGORITHMS:
        return "meta"
    if algorithm not in ALGORITHMS:
        raise unknown("algorithm", algorithm, [*ALGORITHMS, *meta.ALGORITHMS])
    return ALGORITHMS[algorithm].kind


def prepare(algorithm: str, settings: Mapping[str, Any]) -> Job:
    """A config.json can name no code but that of the table of algorithms."""
    module = "meta" if kind_of(algorithm) == "meta" else "training_job"
    return import_module(f"jaxsaerl.runs.{module}").prepare(algorithm, settings)


@cache
def _versions() -> dict[str, str]:
    own = {"jaxsaerl": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        own[name] = next((d.version for d in metadata.distributions(name=name)), "not installed")
    return own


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
    arguments = [own.get("arguments") for own in (saved.get("protocol") or {}, protocol)]
    if None not in arguments and arguments[0] != files.plain(arguments[1]):
        _logger.warning("This run's environment had %s, and now has %s.", *arguments)
        saved = {**saved, "protocol": files.plain(protocol)}
    return {**saved, "settings": settings}
