"""Starting a run and resuming one, whatever its kind."""

import logging
import os
import platform
from collections.abc import Mapping
from contextlib import closing
from importlib import import_module, metadata
from typing import Any, NamedTuple

from jaxsaerl import __version__
from jaxsaerl.errors import InputError, unknown
from jaxsaerl.runs import files
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings.fields import Frames, check, flag
from jaxsaerl.trainer import Trainer

# Each module has `prepare(algorithm, settings) -> Job`. A config.json can name no other code.
_KINDS = {"evolution": "jaxsaerl.runs.evolution", "meta": "jaxsaerl.runs.meta"}
_PACKAGES = ("jax", "jaxlib", "numpy", "flax", "optax", "evosax", "envpool", "gymnax", "brax")
_BUDGETS = ("frames", "iterations")
# These change no result, so a repeated command may change them.
_FREE = ("max_seconds", "checkpoint_seconds", "threads")
# These are resolved once, from the first budget or the first machine.
_CARRIED = ("schedule_frames", "base_iterations", "chunk")
_logger = logging.getLogger("jaxsaerl")


class Job(NamedTuple):
    """A checked run, ready to start."""

    settings: dict[str, Any]
    """Every setting, resolved, as JSON. `prepare` makes the same job from these again."""
    protocol: dict[str, Any]
    trainer: Trainer


def _prepare(kind: str, algorithm: str, settings: Mapping[str, Any]) -> Job:
    if kind not in _KINDS:
        raise unknown("kind of run", kind, _KINDS)
    return import_module(_KINDS[kind]).prepare(algorithm, settings)


def _versions() -> dict[str, str]:
    own = {"jaxsaerl": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        own[name] = next((d.version for d in metadata.distributions(name=name)), "not installed")
    return own


def _new_config(kind: str, algorithm: str, job: Job) -> dict[str, Any]:
    import jax

    device = jax.local_devices()[0]
    return {
        "format_version": files.FORMAT_VERSION,
        "kind": kind,
        "algorithm": algorithm,
        "settings": job.settings,
        "protocol": job.protocol,
        "versions": _versions(),
        "device": {"platform": device.platform, "kind": device.device_kind},
    }


def _run(folder: RunFolder, job: Job, config: dict[str, Any], saved: Any) -> dict[str, Any]:
    """Train `job` in a folder whose config.json was `saved` (None if it had none)."""
    from jaxsaerl.runs import loop

    with closing(job.trainer), folder.locked():
        if (folder.read_config() if folder.holds_run() else None) != saved:
            raise InputError(f"another process has just written {folder.path}. Try again.")
        if config != saved:
            files.write_json(folder.config, config)
        summary = loop.run(job.trainer, folder, loop.Plan.of(job.settings))
    return {**summary, "folder": str(folder.path)}


def _continue(folder: RunFolder, job: Job, saved: dict[str, Any]) -> dict[str, Any]:
    changed = [name for name, now in _versions().items() if saved["versions"].get(name) != now]
    if changed:
        _logger.warning(
            "This run began with other versions of %s, so it may not repeat exactly.",
            ", ".join(changed),
        )
    return _run(folder, job, {**saved, "settings": job.settings}, saved)


def _repeat(
    folder: RunFolder, kind: str, algorithm: str, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Resume a run from the command that began it. The larger of the two budgets holds."""
    saved = folder.read_config()
    mend = "Repeat the first command, use `jaxsaerl resume`, or choose another --out."
    if saved["algorithm"] != algorithm:
        raise InputError(f"{folder.path} holds a {saved['algorithm']} run. {mend}")
    before = saved["settings"]
    carried = {k: before[k] for k in _CARRIED if k in before and settings.get(k) is None}
    job = _prepare(kind, algorithm, {**settings, **carried})
    for name, value in job.settings.items():
        if name in _BUDGETS:
            job.settings[name] = max(value, check(name, Frames, before.get(name)))
        elif name not in _FREE and before.get(name, value) != value:
            raise InputError(
                f"{folder.path} holds a run with {flag(name)} {before[name]}, not {value}. {mend}"
            )
    return _continue(folder, job, saved)


def start(
    kind: str,
    algorithm: str,
    settings: Mapping[str, Any],
    out: str | os.PathLike[str],
    resume_if_exists: bool,
) -> dict[str, Any]:
    """Check a run, and only then make its folder and train it. Returns the summary."""
    folder = RunFolder(out)
    if not folder.holds_run():
        job = _prepare(kind, algorithm, settings)
        return _run(folder, job, _new_config(kind, algorithm, job), saved=None)
    if resume_if_exists:
        return _repeat(folder, kind, algorithm, settings)
    raise InputError(
        f"{folder.path} already holds a run. Continue it with `jaxsaerl resume` or "
        "--resume-if-exists, or choose another --out."
    )


def resume(
    folder: str | os.PathLike[str],
    *,
    frames: int | float | str | None = None,
    iterations: int | None = None,
    max_seconds: float | None = None,
) -> dict[str, Any]:
    """Continue a run from its newest usable checkpoint, exactly as if it had never stopped.

    Args:
        folder: The run's folder.
        frames: A larger budget in all, for a run that counts frames.
        iterations: A larger budget in all, for a run that counts iterations.
        max_seconds: Stop again after this much more training time.

    Returns:
        The content of summary.json, and `folder`.
    """
    run = RunFolder(folder)
    saved = run.read_config()
    settings = {**saved["settings"], "max_seconds": max_seconds}
    for name, other, value in (("frames", "iterations", frames), (*_BUDGETS[::-1], iterations)):
        if value is None:
            continue
        if name not in settings:
            raise InputError(f"{run.path} counts {other}. Use {flag(other)}, not {flag(name)}.")
        budget, before = check(name, Frames, value), check(name, Frames, settings[name])
        if budget < before:
            raise InputError(
                f"{flag(name)} is the budget in all, and {run.path} already has {before:,}. "
                "Give at least that, or leave it out."
            )
        settings[name] = budget
    return _continue(run, _prepare(saved["kind"], saved["algorithm"], settings), saved)
