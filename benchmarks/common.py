"""What the benchmarks share: a description of the machine, a timed run, and result files."""

import platform
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

import jaxsaerl
from jaxsaerl.base.files import write_json
from jaxsaerl.runtime.compilation import compile_timer
from jaxsaerl.runtime.memory import usable_cores

RESULTS = Path(__file__).parent / "results"


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "cores": usable_cores(),
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("jax", "envpool")},
    }


def timed_run(algorithm: str, repeats: int = 1, **settings: Any) -> Iterator[dict[str, Any]]:
    """Each run's `steps`, and the `seconds` of its whole public call but for compilation: the
    set-up, the log, checkpoints and a test of one episode are all counted."""
    call = jaxsaerl.meta_train if "tasks" in settings else partial(jaxsaerl.train, test_episodes=1)
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as out, compile_timer() as compiling:
            started = time.perf_counter()
            result = call(algorithm, **settings, out=out)
            seconds = time.perf_counter() - started - compiling()
        yield {"steps": result.get("steps"), "seconds": seconds}


def save(path: Path | None, result: dict[str, Any]) -> None:
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"machine": machine(), **result})
