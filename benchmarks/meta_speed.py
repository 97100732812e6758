"""Speed and memory of meta-training: python benchmarks/meta_speed.py PART [--save FILE]."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import save

import jaxsaerl


def navigation() -> dict[str, Any]:
    """The median iteration of a real run, after the first, which compiles."""
    result = {}
    variants: dict[str, dict[str, Any]] = {"default": {}, "whole_fisher": {"fisher_fraction": 1.0}}
    for name, settings in variants.items():
        with tempfile.TemporaryDirectory() as out:
            jaxsaerl.meta_train("maml", "navigation", 6, out=out, meta_batch=20, **settings)
            lines = Path(out, "metrics.jsonl").read_text().splitlines()
        ends = np.array([json.loads(line)["seconds"] for line in lines])
        result[name] = {"iteration_seconds": float(np.median(np.diff(ends)))}
    return result


def memory() -> dict[str, Any]:
    """The peak resident memory of an iteration at the paper's largest batch, on Linux."""
    with tempfile.TemporaryDirectory() as out:
        words = f"meta-train maml --tasks ant-direction --iterations 1 --out {out}".split()
        words += ["--meta-batch", "40", "--rollouts", "40"]
        subprocess.run([sys.executable, "-m", "jaxsaerl", *words], check=True)
    return {"peak_gigabytes": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9}


def main() -> None:
    parts: dict[str, Callable[[], Any]] = {"navigation": navigation, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--save", type=Path)
    arguments = parser.parse_args()
    result = parts[arguments.part]()
    print(json.dumps(result, indent=2))
    save(arguments.save, result)


if __name__ == "__main__":
    main()
