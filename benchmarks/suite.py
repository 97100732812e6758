"""Speed, memory and agreement with the CPU, on whatever machine this is. See docs/results.md.

python benchmarks/suite.py [PART...] [--save FILE]

Each part is a process of its own, so that its peak memory is its own and its failure stops no
other. Run it while nothing else runs.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

PARTS = {
    "evosax": "suite_peer:against_evosax",
    "low-rank": "low_rank:measure",
    "scaling": "suite_costs:scaling",
    "learners": "suite_costs:learners",
    "maml": "suite_costs:maml",
    "agreement": "suite_costs:agreement",
    "atari": "suite_costs:atari",
}


def measure(part: str) -> dict[str, Any]:
    import jax
    from common import compile_timer, machine

    module, _, function = PARTS[part].partition(":")
    started = time.perf_counter()
    # An empty cache, so that compile times are those of a first run.
    with tempfile.TemporaryDirectory() as cache, compile_timer() as compiling:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        result = getattr(import_module(module), function)()
        result |= {"seconds": time.perf_counter() - started, "compile_seconds": compiling()}
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return result | {
        "peak_host_gigabytes": host * (1 if sys.platform == "darwin" else 1024) / 1e9,
        "peak_device_gigabytes": device and device / 1e9,
        "machine": machine(),
    }


def in_a_process(part: str, seconds: float) -> dict[str, Any]:
    command = [sys.executable, __file__, "--inside", part]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=max(seconds, 0))
    except subprocess.TimeoutExpired:
        return {"error": "out of time: raise --minutes"}
    if child.returncode:
        return {"error": f"exit {child.returncode}: {child.stderr[-2000:]}"}
    return json.loads(child.stdout.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--save", type=Path, default=Path("suite.json"))
    parser.add_argument("--minutes", type=float, default=9.9, help="the limit for all parts")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        print(json.dumps(measure(arguments.inside)))
        return 0
    if wrong := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {min(wrong)!r}. Choose from {', '.join(PARTS)}.")
    deadline, results = time.monotonic() + 60 * arguments.minutes, {}
    arguments.save.parent.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts or PARTS:
        result = in_a_process(part, deadline - time.monotonic())
        if "machine" in result:
            results["machine"] = result.pop("machine")
        results[part] = result
        print(part, json.dumps(result, indent=2), flush=True)
        arguments.save.write_text(json.dumps(results, indent=2) + "\n")
    return int(any("error" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
