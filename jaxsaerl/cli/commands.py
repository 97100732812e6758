"""The commands that train, resume, evaluate and list. Each is a thin call of a public function."""

import argparse
import json
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import jaxsaerl
from jaxsaerl.cli.options import Parser
from jaxsaerl.runs.job import FREE
from jaxsaerl.settings.algorithms import ALGORITHMS
from jaxsaerl.settings.environment import EnvSettings, PolicySettings
from jaxsaerl.settings.fields import names, short_score
from jaxsaerl.settings.launch import DeviceSettings, LaunchSettings
from jaxsaerl.settings.own import OWN_SETTINGS
from jaxsaerl.settings.run import EliteSettings, RunSettings


def _score(value: float | None) -> str:
    return "not finite" if value is None else short_score(value, 2)


def print_summary(summary: Mapping[str, Any]) -> None:
    if "runs" in summary:
        for run in summary["runs"]:
            print_summary(run)
        return
    print(f"test return  {_score(summary['test_return'])}")
    print(
        f"trained      {summary['frames']:,} frames in {summary['steps']:,} steps and "
        f"{summary['seconds']:,.1f} s ({summary['frames_per_second']:,.0f} frames/s)"
    )
    note = "" if summary["finished"] else " (stopped on time; `jaxsaerl resume` goes on)"
    print(f"run          {summary['folder']}{note}")


def train(arguments: Sequence[str]) -> None:
    rows = "".join(f"\n  {name:<13}{x.description}" for name, x in ALGORITHMS.items())
    parser = Parser(
        "train",
        f"Train a policy. ALGORITHM is one of:{rows}",
        usage="%(prog)s ALGORITHM --env NAME --frames N [options]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("algorithm", metavar="ALGORITHM", help=argparse.SUPPRESS)
    parser.add_run_folder()
    # Help shows a named algorithm's own options. Parsing takes all, to say whose a stray one is.
    own = ALGORITHMS.get(arguments[0]) if {"-h", "--help"} & {*arguments} else None
    groups = (group for entry in ([own] if own else ALGORITHMS.values()) for group in entry.groups)
    parser.add_settings((*dict.fromkeys(groups), LaunchSettings), preset=own.preset if own else {})
    values = parser.read(arguments)
    print_summary(jaxsaerl.train(**values))


def resume(arguments: Sequence[str]) -> None:
    parser = Parser("resume", "Continue a run from its last checkpoint, or extend its budget.")
    parser.add_argument("folder", metavar="DIR", help="The run's folder.")
    parser.add_argument("--frames", metavar="N", help="Change the budget to this many in all.")
    parser.add_argument("--iterations", metavar="N", help="The same, for meta-training.")
    parser.add_argument("--max-seconds", metavar="X", help="Stop after this much more training.")
    parser.add_own_parts(*OWN_SETTINGS)
    parser.add_settings((EnvSettings, RunSettings, EliteSettings), only=FREE)
    parser.add_settings((LaunchSettings,), only={*names(LaunchSettings)} - {"seeds_at_once"})
    values = parser.read(arguments)
    print_summary(jaxsaerl.resume(**values))


def evaluate(arguments: Sequence[str]) -> None:
    parser = Parser(
        "evaluate",
        "Play a run's policy on episodes that training never saw. The environment and its protocol "
        "are the run's, but for the options that you give.",
    )
    parser.add_argument("folder", metavar="DIR", help="The run's folder.")
    parser.add_argument("--episodes", metavar="N", help="How many. Default: 30.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument(
        "--controller", metavar="MODULE:FUNCTION", help="Play this function in the policy's place."
    )
    parser.add_own_parts("network")
    parser.add_settings((EnvSettings, DeviceSettings), only=(*names(EnvSettings), "device"))
    parser.add_settings((PolicySettings,), only={"sample_actions"})
    values = parser.read(arguments)
    as_json = values.pop("json", False)
    result = jaxsaerl.evaluate(**values)
    if as_json:
        print(json.dumps(result))
        return
    count = len(result["returns"]) - result["failed"]
    print(
        f"mean return {_score(result['mean'])} over {count} episodes "
        f"(standard deviation {_score(result['std'])})"
    )
    if result["failed"]:
        print(f"{result['failed']} more met NaN or infinity, and are left out")
    for name, value in result["info"].items():
        print(f"info {name!r}: {_score(value['last'])} at the end, {_score(value['sum'])} in all")


def export(arguments: Sequence[str]) -> None:
    parser = Parser("export", "Write a policy as an ONNX model, which runs without JAX.")
    parser.add_argument("path", metavar="DIR", help="A run's folder, or a policy's .npz file.")
    parser.add_argument("--out", metavar="FILE.onnx", help="By default policy.onnx in DIR.")
    result = jaxsaerl.export(**parser.read(arguments))
    for side in ("inputs", "outputs"):
        print(f"{side:<9}{', '.join(f'{name} {shape}' for name, shape in result[side].items())}")
    print(f"model    {result['path']}")


def list_names(arguments: Sequence[str]) -> None:
    parser = Parser("list", "List the algorithms, their parts and the environments.")
    parser.add_argument(
        "search",
        metavar="WORD",
        nargs="*",
        help="Only names with these words, among EnvPool's, Gymnasium's and Playground's too.",
    )
    search = " ".join(parser.read(arguments).get("search", ())) or None
    if not (found := jaxsaerl.available(search)):
        print(f"No name contains {search!r}.", file=sys.stderr)
    for heading, own in found.items():
        lines = textwrap.wrap("  ".join(own), 96, break_on_hyphens=False)
        print(heading, *(f"  {line}" for line in lines), sep="\n")
