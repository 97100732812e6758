"""XLA's options, its persistent cache, and the time that it takes."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import find_top_trace

from jaxsaerl.runtime import hardware, memory

CPU_FUSIONS = "xla_cpu_experimental_ynn_fusion_type"
# For small networks, where sharing one step among the cores only costs.
ONE_CORE = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    CPU_FUSIONS: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
# XLA would drop each `optimization_barrier` before it fuses loops.
WITH_BARRIERS = {
    "xla_disable_hlo_passes": "cse_barrier_expander",
    CPU_FUSIONS: ONE_CORE[CPU_FUSIONS],
}
ONE_CORE_WITH_BARRIERS = ONE_CORE | {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,cse_barrier_expander"
}
# For a program that runs briefly. It compiles in under half the time, and takes up to 1.6 times as
# long to run.
BRIEF = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    CPU_FUSIONS: ONE_CORE[CPU_FUSIONS],
}
# For a program that runs once and on few numbers: it compiles in a third of the time.
ONCE = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
_CACHE_BYTES = 2**31


@cache
def _is_known(option: str, value: Any) -> bool:
    try:
        with jax.ensure_compile_time_eval():
            probe = jax.jit(jax.lax.optimization_barrier, compiler_options={option: value})
            probe.lower(0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def jit(function: Callable, cpu_options: Mapping[str, Any] | None = None, **kwargs: Any) -> Any:
    """`jax.jit` for a function that is called from the host, never from inside another `jit`.

    `cpu_options` only tune speed, so those that this XLA does not know are left out, as are those
    that the user has set in XLA_FLAGS.
    """
    if not hardware.on_cpu():
        return jax.jit(function, **kwargs)
    if cpu_options is None:
        # JAX 0.10's library fusions make batched Brax physics 40 times slower.
        cpu_options = {CPU_FUSIONS: ""} if jax.__version_info__ < (0, 11) else {}
    # XLA would split a program into 32 parts however few cores compile them, and each part costs.
    wanted = {"xla_cpu_parallel_codegen_split_count": min(memory.usable_cores(), 32), **cpu_options}
    flags = os.environ.get("XLA_FLAGS", "")
    options = {k: v for k, v in wanted.items() if k not in flags and _is_known(k, v)}
    return jax.jit(function, compiler_options=options, **kwargs)


def tracing() -> bool:
    """Whether this call is under `jit`, `vmap`, `scan` or another of JAX's transformations."""
    return type(find_top_trace(())).__name__ != "EvalTrace"


def staged(function: Callable, cpu_options: Mapping[str, Any] | None = None, **kwargs: Any) -> Any:
    """`jit` when the host calls it, and part of the larger program when that is being traced."""
    compiled = jit(function, cpu_options, **kwargs)

    def call(*arguments: Any) -> Any:
        return (function if tracing() else compiled)(*arguments)

    return call


def method(
    cpu_options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Callable[[Callable], Any]:
    """A decorator that makes a method `staged`, once for each object."""
    return lambda function: cached_property(
        lambda self: staged(partial(function, self), cpu_options, **kwargs)
    )


def enable_cache() -> None:
    """Keep compiled programs between runs, unless the user has chosen a place for them."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    with suppress(OSError, RuntimeError):  # Without a writable home, every run compiles.
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(home, "jaxsaerl", "xla")
        folder.mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # Even the smallest program is read in a tenth of the time that it takes to compile.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        mark = folder.with_name(f"pruned-{date.today()}")
        if not mark.exists():  # Once a day, since listing thousands of programs delays a start.
            for older in folder.parent.glob("pruned-*"):
                older.unlink(missing_ok=True)
            mark.touch()
            _prune(folder)


def _prune(folder: Path) -> None:
    """Drop the oldest programs beyond the limit. JAX's own limit lists the folder at every
    write."""
    stats = {path: path.stat() for path in folder.rglob("*") if path.is_file()}
    total = 0
    for path in sorted(stats, key=lambda path: -stats[path].st_mtime):
        total += stats[path].st_size
        if total > _CACHE_BYTES:
            path.unlink(missing_ok=True)


@contextmanager
def compile_timer() -> Iterator[Callable[[], float]]:
    """Yield a function that gives the seconds spent tracing and compiling in the block so far."""
    spans: list[tuple[float, float]] = []

    def listen(event: str, start: float, end: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end))

    def seconds() -> float:
        total = covered = 0.0
        for start, end in sorted(spans):  # Traces nest, so spans overlap.
            total += max(0.0, end - max(start, covered))
            covered = max(covered, end)
        return total

    jax.monitoring.register_event_time_span_listener(listen)  # type: ignore[arg-type]
    try:
        yield seconds
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)  # type: ignore[arg-type]
