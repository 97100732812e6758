"""What the benchmarks share: a description of the machine, timed runs, and result files."""

import json
import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

import jaxsaerl

RESULTS = Path(__file__).parent / "results"


class EnoughError(Exception):
    """Raised in a callback, it ends the run."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "cores": cores(),
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("jax", "envpool")},
    }


@contextmanager
def compile_timer() -> Iterator[Callable[[], float]]:
    """Yield a function that gives the seconds spent tracing and compiling in the block so far."""
    spans = []

    def listen(event: str, start: float, end: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end))

    def seconds() -> float:
        total = covered = 0.0
        for start, end in sorted(spans):  # Traces nest, so spans overlap.
            total += max(0.0, end - max(start, covered))
            covered = max(covered, end)
        return total

    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield seconds
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)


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


def timed_steps(
    algorithm: str,
    steps: int,
    peer: Callable[[dict[str, Any]], Any],
    *,
    warm: int = 1,
    **settings: Any,
) -> list[dict[str, Any]]:
    """The log's lines for so many steps after the first `warm`, each with what it `spent`: its
    `frames`, its `seconds` but for compilation, and its `cpu_seconds`.

    `peer` is called after each, with the run's resolved settings, and is not counted. So the two
    take turns, and meet the same drift in the machine's speed. The simulator must be one that the
    host steps, since a compiled one logs many steps at once.
    """
    lines, before = [], {}

    def totals(line: dict[str, Any]) -> dict[str, float]:
        seconds = time.perf_counter() - compiling()
        return {"frames": line["frames"], "seconds": seconds, "cpu_seconds": time.process_time()}

    def listen(line: dict[str, Any]) -> None:
        if line["step"] > warm:
            lines.append(line | {"spent": {k: x - before[k] for k, x in totals(line).items()}})
            peer(json.loads(Path(out, "config.json").read_bytes())["settings"])
        if len(lines) == steps:
            raise EnoughError
        before.update(totals(line))

    with tempfile.TemporaryDirectory() as out, compile_timer() as compiling, suppress(EnoughError):
        jaxsaerl.train(algorithm, **settings, callback=listen, out=out)
    return lines


def save(path: Path | None, result: dict[str, Any]) -> None:
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"machine": machine(), **result}, indent=2) + "\n")
