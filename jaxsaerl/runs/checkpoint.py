"""Checkpoints: an algorithm's state with the loop's position, each in one checksummed file.

An array's name is its path in the state, so those are part of the format: see migrate.py.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.learner import replay
from jaxsaerl.runs import migrate
from jaxsaerl.runs.folder import RunFolder


def _named(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_saved(name: str) -> bool:
    """Evolution's matrix is large, and is drawn again from the seed."""
    return not name.startswith("inner/matrix/")


def to_arrays(state: Any) -> dict[str, Any]:
    """A random key becomes its data."""
    named = {name: x for name, x in _named(state).items() if _is_saved(name)}
    return {name: jax.random.key_data(x) if _is_key(x) else x for name, x in named.items()}


def from_arrays(template: Any, arrays: Mapping[str, Any]) -> Any:
    """The inverse of `to_arrays`, for a state of the same form as `template`."""

    def restored(name: str, like: Any) -> jax.Array:
        if not _is_saved(name):
            return like
        array = jax.device_put(arrays[name])
        return jax.random.wrap_key_data(array) if _is_key(like) else array

    leaves = [restored(name, like) for name, like in _named(template).items()]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


_KEPT = 2
_logger = logging.getLogger("jaxsaerl")


class Position(NamedTuple):
    """How far a run has come."""

    step: int = 0
    frames: int = 0
    seconds: float = 0.0
    test_return: float | None = None
    """Set if this step was tested."""
    validation_return: float | None = None
    """The elite's, in a run that has one."""


def _saved(folder: RunFolder) -> list[Path]:
    """Newest first."""
    return sorted(folder.checkpoints.glob("step-*.npz"), reverse=True)


def save(folder: RunFolder, state: Any, position: Position) -> None:
    """Write a checkpoint, and only then remove all older ones but the last."""
    folder.sync_log()
    folder.checkpoints.mkdir(exist_ok=True)
    path = folder.checkpoints / f"step-{position.step:012d}.npz"
    files.write_arrays(path, {"position": position._asdict()}, to_arrays(state))
    for old in _saved(folder)[_KEPT:]:
        old.unlink()


def _load(folder: RunFolder, path: Path, template: Any) -> tuple[Any, Position]:
    header, arrays = files.read_arrays(path)
    position = Position(*map(header["position"].get, Position._fields))
    blank = to_arrays(template)
    arrays = replay.resized(
        migrate.checkpoint(header["format_version"], arrays, blank, position), blank
    )
    for name, leaf in blank.items():
        if name not in arrays or arrays[name].shape != np.shape(leaf):
            raise InputError(
                f"{path} does not fit the settings in {folder.config}: it has no {name!r} of the "
                f"shape {np.shape(leaf)}. Undo any edit to that file."
            )
    return from_arrays(template, arrays), position


def _allow_restart(folder: RunFolder, faults: list[str]) -> None:
    """The start stands in for the checkpoint before the first, but never for a later one."""
    written = len(list(folder.checkpoints.glob("step-*")))
    if (faults and written >= _KEPT) or (folder.policy.exists() and not written):
        raise InputError(
            f"no checkpoint is usable: {'; '.join(faults) or f'{folder.checkpoints} is empty'}. "
            "Restore the files from a backup, or train again in another folder."
        )
    if folder.policy.exists():  # It is better than those that the next checkpoints will bring.
        folder.policy.replace(folder.path / "policy-before-restart.npz")


def restore(folder: RunFolder, initial: Any) -> tuple[Any, Position]:
    """The newest usable checkpoint, or `initial` if the run has none; the log is cut to match."""
    state, position, damaged = initial, Position(), {}
    for path in _saved(folder):
        try:
            state, position = _load(folder, path, initial)
            break
        except files.DamagedFileError as error:
            damaged[path] = str(error)
    if position.step == 0:
        _allow_restart(folder, list(damaged.values()))
    for path, reason in damaged.items():
        _logger.warning("%s; going on from step %d.", reason, position.step)
        path.replace(path.with_suffix(".damaged"))
    folder.cut_log(position.step)
    return state, position
