"""The commands of meta-RL. Each is a thin call of a public function."""

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jaxsaerl
from jaxsaerl.cli.commands import print_summary
from jaxsaerl.cli.options import Parser
from jaxsaerl.settings.launch import DeviceSettings, LaunchSettings
from jaxsaerl.settings.meta import GROUPS, MetaTestSettings

_MOST_ROWS = 12


def meta_train(arguments: Sequence[str]) -> None:
    parser = Parser(
        "meta-train",
        "Train a policy that adapts to a new task in a few gradient steps. maml trains one model, "
        "and esnps also a specialist for each part of the goals.",
        usage="%(prog)s maml|esnps --tasks FAMILY --iterations N [options]",
    )
    parser.add_argument("algorithm", metavar="ALGORITHM", help=argparse.SUPPRESS)
    parser.add_run_folder()
    parser.add_settings((*GROUPS, LaunchSettings))
    values = parser.read(arguments)
    print_summary(jaxsaerl.meta_train(**values))


def meta_test(arguments: Sequence[str]) -> None:
    parser = Parser("meta-test", "Adapt a meta-trained run to held-out tasks.")
    parser.add_argument("folder", metavar="DIR", help="The run's folder.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_own_parts("tasks")
    parser.add_settings((MetaTestSettings, DeviceSettings))
    values = parser.read(arguments)
    as_json = values.pop("json", False)
    result = jaxsaerl.meta_test(**values)
    print(json.dumps(result) if as_json else _table(result))


def _estimate(mean: float | None, interval: float | None) -> str:
    if mean is None:
        return "not finite"
    return f"{mean:.2f}" if interval is None else f"{mean:.2f} ± {interval:.2f}"


def _table(result: Mapping[str, Any]) -> str:
    columns = {"fresh rollouts": list(map(_estimate, result["returns"], result["intervals"]))}
    if "selected_returns" in result:
        pairs = result["selected_returns"], result["selected_intervals"]
        columns["as selected"] = list(map(_estimate, *pairs))
    last = len(result["returns"]) - 1
    steps = sorted({*range(0, last, -(-last // _MOST_ROWS) or 1), last})
    lines = [
        f"{result['method']} on {result['test_tasks']} held-out {result['tasks']} tasks: "
        "mean return and 95% interval",
        "step" + "".join(f"{title:>20}" for title in columns),
        *(f"{k:>4}" + "".join(f"{cells[k]:>20}" for cells in columns.values()) for k in steps),
        f"cost for each task: {result['gradient_steps']} gradient steps, "
        f"{result['frames']:,.0f} frames",
    ]
    if "tuning" in result:
        frames = result["tuning"]["frames"]
        lines.append(f"later rate {result['later_rate']:g}, tuned with {frames:,} frames in all")
    if result["blown_up"]:
        lines.append(f"episodes that blew up and are left out: {result['blown_up']}")
    return "\n".join(lines)
