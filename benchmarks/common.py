"""What the benchmarks share: a description of the machine, and result files."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from jaxsaerl.memory import usable_cores
from jaxsaerl.runs.files import write_json

RESULTS = Path(__file__).parent / "results"


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "cores": usable_cores(),
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("jax", "envpool")},
    }


def save(path: Path | None, result: dict[str, Any]) -> None:
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"machine": machine(), **result})
