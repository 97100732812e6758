"""The command that runs a study."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import jaxsaerl
from jaxsaerl.base.errors import RunError
from jaxsaerl.cli.options import Parser
from jaxsaerl.settings.launch import LocalSettings
from jaxsaerl.settings.studies import built_in


def _listing(runs: Sequence[Mapping[str, Any]]) -> None:
    rows = [
        (
            "done" if run["finished"] else "to do",
            run["env"],
            run["label"] if run["label"].isprintable() else repr(run["label"]),
            f"seed {run['seed']}",
            f"{run['frames']:,} frames",
            " ".join([run["algorithm"], *(f"{k}={v}" for k, v in run["settings"].items())])
            + (f"; tests: {', '.join(run['tests'])}" if run["tests"] else ""),
        )
        for run in runs
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def study(arguments: Sequence[str]) -> None:
    parser = Parser("study", "Run a grid of runs, and report on it. The same command goes on.")
    parser.add_argument("name", metavar="NAME|FILE.toml", help=f"One of {', '.join(built_in())}.")
    parser.add_argument("--out", metavar="DIR", help="The study's folder; by default runs/NAME.")
    parser.add_argument("--scale", metavar="smoke|laptop|paper", help="Default: laptop.")
    parser.add_argument("--part", metavar="I/N", help="Do only this share, from 1/N to N/N.")
    parser.add_argument("--dry-run", action="store_true", help="List the runs and their frames.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_settings((LocalSettings,))
    values = parser.read(arguments)
    as_json = values.pop("json", False)
    result = jaxsaerl.study(**values)
    runs, failures = result["runs"], result["failures"]
    if as_json:
        print(json.dumps(result))
    else:
        _listing(runs if values.get("dry_run") else ())
        done = sum(run["finished"] for run in runs)
        print(f"{len(runs):,} runs of {result['frames']:,} frames in all; {done:,} finished")
        if result["report"]:
            print(f"report  {result['report']}")
    if failures:
        raise RunError(
            f"{len(failures)} of the runs failed. The same command tries them again. The first is "
            f"{failures[0]['folder']}: {failures[0]['error']}"
        )
