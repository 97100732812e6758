"""Strict JSON, array archives and saved policies, each written whole or not at all."""

import json
import math
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jaxsaerl.base.errors import InputError

FORMAT_VERSION = 3
PARTIAL = ".partial"
_HEADER = "header.json"
_STRICT = json.JSONEncoder(allow_nan=False)


class DamagedFileError(Exception):
    """A file is missing, cut short, or fails its checksum."""


def plain(value: Any) -> Any:
    """`value` in JSON's types, with null for numbers that are not finite."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any) -> str:
    """One line of strict JSON. Most values are plain already, and converting them is slow."""
    try:
        return _STRICT.encode(value)
    except (TypeError, ValueError):
        return _STRICT.encode(plain(value))


def safe_name(text: str) -> str:
    """`text` as part of a file's name, on any system."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text).strip("-.")[:60] or "unnamed"


def check_format(content: Any, path: Path) -> None:
    """Refuse content that a newer release wrote, or that no release did."""
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise DamagedFileError(f"{path} has no format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has the newer format {version}, and this jaxsaerl reads up to format "
            f"{FORMAT_VERSION}. Upgrade jaxsaerl."
        )


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once all of it is on the disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # Not every system can sync a directory.
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(plain(content), indent=2).encode() + b"\n")


def json_holds(path: Path, key: str) -> bool:
    """Whether the file is a whole JSON object with a true value under `key`."""
    with suppress(OSError, ValueError, AttributeError):
        return bool(json.loads(path.read_bytes()).get(key))
    return False


def write_arrays(path: Path, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write an .npz archive with a JSON header. Equal content gives equal bytes."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        text = json.dumps(plain({"format_version": FORMAT_VERSION, **header}), indent=2)
        archive.writestr(zipfile.ZipInfo(_HEADER), text)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def read_arrays(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and arrays of an archive whose checksums hold. Never unpickles."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(archive.read(_HEADER))
            check_format(header, path)
            # No checksum covers the index, where a wrong length hides the entries that follow.
            if any(entry.comment for entry in archive.infolist()):
                raise ValueError("its index is wrong")
            for name in archive.namelist():
                if name != _HEADER:
                    with archive.open(name) as member:
                        array = np.lib.format.read_array(member, allow_pickle=False)
                        member.read()  # The checksum is compared only at the member's end.
                    arrays[name.removesuffix(".npy")] = array
    except (InputError, DamagedFileError, MemoryError, PermissionError):
        raise
    except Exception as error:  # Damage surfaces as whichever error its place gives rise to.
        raise DamagedFileError(f"{path} is damaged ({error})") from error
    return header, arrays


class SavedPolicy(NamedTuple):
    description: Mapping[str, Any]
    """JSON that says which network the arrays fill."""
    arrays: Mapping[str, np.ndarray]


def write_policy(path: Path, policy: SavedPolicy) -> None:
    write_arrays(path, {"policy": policy.description}, policy.arrays)


def policy_file(path: Any) -> Path:
    """A place for one policy outside any run, whose own files it must never replace."""
    file = Path(os.path.expanduser(path)) if isinstance(path, str | os.PathLike) else Path()  # noqa: PTH111
    if file.suffix != ".npz" or file.is_dir():
        raise InputError(f"a policy is saved as a .npz file, not as {path!r}.")
    if file.name == "policy.npz" and file.with_name("config.json").exists():
        raise InputError(f"{file} is a run's own policy. Choose another name.")
    return file


def save_policy(path: Any, policy: SavedPolicy) -> None:
    file = policy_file(path)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_policy(file, policy)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}. Choose another.") from None
