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

_KEPT = 2
_logger = logging.getLogger("jaxsaerl")


def _is_redrawn(part: Any) -> bool:
    """Evolution's matrix is large, and follows from the seed."""
    return getattr(part, "redrawn", False) is True


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_arrays(state: Any) -> dict[str, Any]:
    """A random key becomes its data."""
    return {
        _name(path): jax.random.key_data(x) if _is_key(x) else x
        for path, x in jax.tree.leaves_with_path(state, _is_redrawn)
        if not _is_redrawn(x)
    }


def from_arrays(template: Any, arrays: Mapping[str, Any]) -> Any:
    """The inverse of `to_arrays`, for a state of the same form as `template`."""

    def restored(path: Any, like: Any) -> Any:
        if _is_redrawn(like):
            return like
        array = np.asarray(arrays[_name(path)])
        if _is_key(like):
            return jax.random.wrap_key_data(jax.device_put(array), impl=jax.random.key_impl(like))
        # NumPy saves bfloat16 and its kin as bare bytes.
        return jax.device_put(array.view(like.dtype) if array.dtype.kind == "V" else array)

    return jax.tree.map_with_path(restored, template, is_leaf=_is_redrawn)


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
    misfits = [x for x in blank if x not in arrays or arrays[x].shape != np.shape(blank[x])]
    if header["format_version"] == files.FORMAT_VERSION:  # Going on would lose these.
        misfits += sorted(arrays.keys() - blank.keys())
    if misfits:
        raise InputError(
            f"{path} does not fit the settings in {folder.config}: they differ in {misfits[0]!r}. "
            "Undo any edit to that file, and give any parts of your own as they were."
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
