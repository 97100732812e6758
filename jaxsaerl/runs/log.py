"""Bringing metrics.jsonl back to a checkpoint, whatever has been done to it since."""

import json
import logging
from pathlib import Path

from jaxsaerl.base import files

_logger = logging.getLogger("jaxsaerl")


def _step_of(line: str) -> int:
    """0 for a line that is torn."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0


def cut(path: Path, step: int) -> None:
    """Keep the whole lines up to this `step`, and say if some of them are missing."""
    before = path.read_bytes() if path.exists() else b""
    lines = before.decode("utf-8-sig", "replace").splitlines()
    kept = [line for line in lines if 0 < _step_of(line) <= step]
    if len(kept) < step:
        _logger.warning(
            "%s has a gap: it lacks %d of the first %d steps.", path, step - len(kept), step
        )
    if (after := "".join(line + "\n" for line in kept).encode()) != before:
        with files.replacing(path) as file:
            file.write(after)
