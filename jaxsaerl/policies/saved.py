"""A policy as plain data, independent of any library's classes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError


class SavedPolicy(NamedTuple):
    description: Mapping[str, Any]
    """JSON that says which network the arrays fill."""
    arrays: Mapping[str, np.ndarray]


def write_policy(path: Path, policy: SavedPolicy) -> None:
    files.write_arrays(path, {"policy": policy.description}, policy.arrays)


def policy_file(path: Any) -> Path:
    """A place for one policy outside any run, whose own files it must never replace."""
    file = Path(os.path.expanduser(path)) if isinstance(path, str | os.PathLike) else Path()  # noqa: PTH111
    if file.suffix != ".npz" or file.is_dir():
        raise InputError(f"a policy is saved as a .npz file, not as {path!r}.")
    if file.name == "policy.npz" and file.with_name("config.json").exists():
        raise InputError(f"{file} is a run's own policy. Choose another name.")
    return file
