"""A run's folder: its files, its lock and its log."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import filelock

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError
from jaxsaerl.base.files import SavedPolicy, write_policy
from jaxsaerl.runs import migrate

_CONFIG_KEYS = {"kind": str, "algorithm": str, "settings": dict, "versions": dict}
_logger = logging.getLogger("jaxsaerl")


def _step_of(line: str) -> int:
    """0 for a line of the log that is torn."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0


class RunFolder:
    """The files of one run. Making this object touches none of them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"a folder is given by its path, not as a {type(path).__name__}.")
        if path == "":  # Most likely an unset shell variable.
            raise InputError("the folder's name is empty. Give one, or . for this folder.")
        # Unlike Path's own method, this leaves an unknown ~name as it is.
        self.path = Path(os.path.expanduser(path))  # noqa: PTH111
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.policy = self.path / "policy.npz"
        self.floors = self.path / "floors.json"
        self.checkpoints = self.path / "checkpoints"

    def holds_run(self) -> bool:
        """Whether a run has written here. Other files, such as a job's log, do not count."""
        own = (self.config, self.metrics, self.summary, self.policy, self.checkpoints)
        return any(os.path.lexists(path) for path in own)

    def is_finished(self) -> bool:
        """Whether its run has spent its budget."""
        return files.json_holds(self.summary, "finished")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder and be its only writer. The system frees the lock if the process dies."""
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"another process is writing {self.path}. Wait for it, stop it, or use another "
                "folder."
            ) from None
        except OSError as error:
            raise InputError(
                f"cannot write a run in {self.path}: {error.strerror}. Choose another folder."
            ) from None
        try:
            for folder in (self.path, self.checkpoints):
                for suffix in ("json", "npz"):
                    for leftover in folder.glob(f"*.{suffix}{files.PARTIAL}"):
                        leftover.unlink()
            yield
        finally:
            lock.release()

    def read_config(self) -> dict[str, Any]:
        """The run's config.json, or an InputError that says why this is no usable run."""
        try:
            config = json.loads(self.config.read_bytes())
            files.check_format(config, self.config)
            for key, kind in _CONFIG_KEYS.items():
                if not isinstance(config.get(key), kind):
                    raise files.DamagedFileError(f"config.json lacks {key!r}")
        except InputError:
            raise
        except (FileNotFoundError, NotADirectoryError):
            reason = "it has no config.json" if self.path.exists() else "it does not exist"
            raise self._no_run(reason) from None
        except (OSError, ValueError, RecursionError, files.DamagedFileError) as error:
            raise InputError(
                f"{self.config} is damaged ({error}). Restore it from a backup."
            ) from None
        return migrate.config(config)

    def read_meta_config(self) -> dict[str, Any]:
        """The config.json of a run that must be one of meta-training."""
        config = self.read_config()
        if config["kind"] != "meta":
            raise InputError(
                f"{self.path} holds a {config['algorithm']} run, which has no meta-trained model. "
                "Give a folder that `jaxsaerl meta-train` wrote, or use `jaxsaerl evaluate`."
            )
        return config

    def read_train_config(self) -> dict[str, Any]:
        """The config.json of a run that must be one of `train`."""
        config = self.read_config()
        if config["kind"] == "meta":
            raise InputError(
                f"{self.path} holds a {config['algorithm']} run, whose models must adapt to a task "
                "first. Use `jaxsaerl meta-test`, or `jaxsaerl.adapt`."
            )
        return config

    def _no_run(self, reason: str) -> InputError:
        nearby = [*self.path.glob("*/config.json"), *self.path.parent.glob("*/config.json")]
        names = [str(config.parent) for config in nearby if config != self.config]
        nearest = get_close_matches(str(self.path), names, n=1, cutoff=0.5)
        fix = f"Did you mean {nearest[0]!r}?" if nearest else "Give a folder that training wrote."
        return InputError(f"{self.path} is not a run: {reason}. {fix}")

    def used(self, budget: str) -> int:
        """The "frames" or "iterations" of the newest checkpoint that can be read."""
        for path in sorted(self.checkpoints.glob("step-*.npz"), reverse=True):
            with suppress(files.DamagedFileError):
                return files.read_arrays(path)[0]["position"][budget.replace("iterations", "step")]
        return 0

    def log(self, lines: Iterable[Mapping[str, Any]]) -> None:
        """Append to metrics.jsonl."""
        text = "".join(files.to_json(line) + "\n" for line in lines)
        with self.metrics.open("ab") as file:
            file.write(text.encode())

    def cut_log(self, step: int) -> None:
        """Keep the whole lines up to this `step`, and say if some of them are missing."""
        before = self.metrics.read_bytes() if self.metrics.exists() else b""
        lines = before.decode("utf-8-sig", "replace").splitlines()
        kept = [line for line in lines if 0 < _step_of(line) <= step]
        if (lost := step - len(kept)) > 0:
            _logger.warning(
                "%s has a gap: it lacks %d of the first %d steps.", self.metrics, lost, step
            )
        if (after := "".join(line + "\n" for line in kept).encode()) != before:
            with files.replacing(self.metrics) as file:
                file.write(after)

    def sync_log(self) -> None:
        with self.metrics.open("ab") as file:
            os.fsync(file.fileno())

    def write_policy(self, policy: SavedPolicy) -> None:
        write_policy(self.policy, policy)

    def _is_custom(self) -> bool:
        return self.read_config()["kind"] == "custom"

    def read_policy(self) -> SavedPolicy:
        fix = "`jaxsaerl resume` writes it."
        if not self.policy.exists() and self.is_finished() and self._is_custom():
            raise InputError(
                f"{self.path} was trained by your own functions, so only its checkpoints hold "
                "their state. A subclass of jaxsaerl.Algorithm also saves a policy."
            )
        if not self.policy.exists():
            raise InputError(f"{self.path} has no policy yet. {fix}")
        try:
            header, arrays = files.read_arrays(self.policy)
        except files.DamagedFileError as error:
            raise InputError(f"{error}. {fix}") from None
        if not isinstance(header.get("policy"), dict):
            raise InputError(
                f"{self.policy} holds no policy. Give a run's folder or its policy.npz."
            )
        return SavedPolicy(header["policy"], migrate.policy(header["format_version"], arrays))
