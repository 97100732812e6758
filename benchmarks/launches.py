"""Kernel launches in sequence for each frame, from each algorithm's step compiled for an H100.

It needs no GPU, only JAX's plugin for CUDA at JAX's own version:

    pip install --no-deps --target /tmp/cuda nvidia-cuda-nvcc-cu12 \\
        jax-cuda12-pjrt==0.10.2 jax-cuda12-plugin==0.10.2
    PYTHONPATH=/tmp/cuda python benchmarks/launches.py sac --loops

Nothing is timed. Each fusion, copy or library call is one launch, and a condition costs its dearest
branch. A loop over episodes runs to their time limit. Any other loop whose length XLA does not know
is counted once, and the count is then marked as a lower bound.
"""

import argparse
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from common import save
from jax.experimental import topologies

import jaxsaerl
from jaxsaerl.runtime import hardware, loops

_ENVS, _MEMBERS = {"num_envs": 4096}, {"population": 4096}
_TASKS = {"meta_batch": 256, "rollouts": 16}
_PENDULUM = {"env": "Pendulum-v1", "frames": "10M"}
_NAVIGATION = {"tasks": "navigation", "iterations": 100}
# Each algorithm's task, and the settings with which it plays 4,096 episodes at once.
CASES = {
    "saerl": (_PENDULUM, _ENVS),
    "sac": (_PENDULUM, _ENVS),
    "dqn": (_PENDULUM | {"env": "CartPole-v1"}, _ENVS),
    "ppo": (_PENDULUM, _ENVS),
    "a3c": (_PENDULUM, _ENVS),
    "pe-saerl": (_PENDULUM, _MEMBERS),
    "pe-fcps-ncs": (_PENDULUM, _MEMBERS),
    "ncs": (_PENDULUM, _MEMBERS),
    "ces": (_PENDULUM, _MEMBERS),
    "maml": (_NAVIGATION, _TASKS),
    "esnps": (_NAVIGATION, _TASKS),
    "goal-search": ({"tasks": "navigation", "frames": "10M"}, _ENVS),
}
_MEMORY = 80 * 2**30
_LIMITS = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": _MEMORY,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "runtime_version": '"12.8.0"',
    "driver_version": '"13.0.0"',
}
_H100 = (
    'platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } gpu_device_info { '
    + " ".join(f"{name}: {value}" for name, value in _LIMITS.items())
    + " }"
)
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_INSTRUCTION = re.compile(r" = .*? ([a-z][a-z-]*)\(")
_CALLED = re.compile(r"(?:body|condition|to_apply|_computations?)=(\{[^}]*\}|%[\w.-]+)")


class Block(NamedTuple):
    """A program, a loop's body or a condition's dearest branch."""

    name: str
    trips: int | None
    kernels: int
    """Its own, in one trip."""
    inner: list["Block"]

    @property
    def launches(self) -> int:
        return (self.trips or 1) * (self.kernels + sum(block.launches for block in self.inner))

    @property
    def exact(self) -> bool:
        return self.trips is not None and all(block.exact for block in self.inner)

    def lines(self, depth: int = 1) -> Iterator[str]:
        trips = "?" if self.trips is None else self.trips
        yield f"{'  ' * depth}{self.name}: {trips} × {self.kernels} own, {self.launches:,} in all"
        for block in self.inner:
            yield from block.lines(depth + 1)


def blocks_of(program: str, episode_steps: int) -> Block:
    """From the text of a compiled program."""
    computations: dict[str, list[str]] = {}
    for line in program.splitlines():
        if line.endswith("{") and not line.startswith(" "):
            instructions = computations[line.split()[0]] = []
        elif line.startswith(" ") and _INSTRUCTION.search(line):
            instructions.append(line)

    def read(name: str) -> Block:
        kernels, inner = 0, []
        for line in computations[name]:
            operation = _INSTRUCTION.search(line)[1]
            if operation in ("while", "conditional", "call"):
                names = re.findall(r"%[\w.-]+", " ".join(_CALLED.findall(line)))
                called = [read(name) for name in names]
                if operation == "while":
                    inner.append(loop(line, *called))
                else:
                    inner.append(max(called, key=lambda block: block.launches))
            elif operation not in _NO_KERNEL and not operation.endswith("-done"):
                kernels += 1
        return Block(name, 1, kernels, inner)

    def loop(line: str, test: Block, body: Block) -> Block:
        if stated := re.search(r"known_trip_count\W+n\W+(\d+)", line):
            return body._replace(trips=int(stated[1]))  # The host need not run its test.
        plays = [block.trips for block in body.inner] == [loops.STEPS_A_TEST]
        trips = math.ceil(episode_steps / loops.STEPS_A_TEST) if plays else None
        return body._replace(trips=trips, kernels=body.kernels + test.launches)

    return read("ENTRY")


def as_on_a_gpu() -> Any:
    """A context in which algorithms are built and traced as they would be there."""
    return mock.patch.object(hardware, "on_cpu", lambda: False)


def make(name: str, **settings: Any) -> jaxsaerl.Algorithm:
    with mock.patch("jaxsaerl.runtime.memory.device_bytes", lambda: _MEMORY):
        return getattr(jaxsaerl.algorithms, name.replace("-", "_"))(**CASES[name][0] | settings)


@as_on_a_gpu()
def compiled_step(name: str, **settings: Any) -> tuple[Any, int, int]:
    """The program, the frames of the first step, and the most steps in an episode."""
    algorithm, key = make(name, **settings), jax.random.key(0)
    init, step = jax.jit(algorithm.init), jax.jit(algorithm.step)
    (gpu,) = topologies.get_topology_desc("", "cuda", target_config=_H100, topology="1x1x1").devices
    place = jax.sharding.SingleDeviceSharding(gpu)
    state = jax.tree.map(lambda x: x.update(sharding=place), jax.eval_shape(init, key))
    traced = jax.jit(step, donate_argnums=0, out_shardings=place).trace(state)
    if "callback" in str(traced.jaxpr):
        raise SystemExit(f"{name} calls the host.")
    program = traced.lower().compile({"xla_gpu_autotune_level": 0})
    # The CPU runs only what the count of frames depends on, which for a learner is nothing.
    frames = int(jax.jit(lambda key: step(init(key))[1]["frames"])(key))
    horizon = algorithm.protocol.get("horizon") or algorithm.env.max_steps
    return program, frames, horizon


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    return name, value if value[:1].isalpha() and value not in ("true", "false") else json.loads(
        value
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ALGORITHM", help="by default all")
    parser.add_argument("--sizes", nargs="+", choices=("default", "wide"))
    parser.add_argument("--set", nargs="+", type=_setting, default=[], metavar="NAME=VALUE")
    parser.add_argument("--loops", action="store_true", help="show where the launches are")
    parser.add_argument("--programs", type=Path, help="a folder for the programs' text")
    parser.add_argument("--save", type=Path)
    args = parser.parse_args()
    if unknown := set(args.names) - CASES.keys():
        parser.error(f"{', '.join(unknown)} is not among {', '.join(CASES)}")
    jax.config.update("jax_platforms", "cpu")  # The plugin would look for a driver.
    results: dict[str, dict[str, Any]] = {}
    for name in args.names or CASES:
        for size in args.sizes or ("default", "wide"):
            wide = CASES[name][1] if size == "wide" else {}
            program, frames, horizon = compiled_step(name, **wide | dict(args.set))
            step = blocks_of(text := program.as_text(), horizon)
            each, peak = step.launches / frames, program.memory_analysis().peak_memory_in_bytes
            print(
                f"{name}, {size}: {'' if step.exact else 'at least '}{each:.3g} launches a frame "
                f"({step.launches:,} for {frames:,} frames), {peak / 1e6:,.0f} MB",
                *(step.lines() if args.loops else ()),
                sep="\n",
                flush=True,
            )
            counted = {"launches": step.launches, "frames": frames, "exact": step.exact}
            results.setdefault(name, {})[size] = counted | {"peak_bytes": peak}
            if args.programs:
                args.programs.mkdir(parents=True, exist_ok=True)
                (args.programs / f"{name}-{size}.txt").write_text(text)
    save(args.save, results)


if __name__ == "__main__":
    main()
