"""The commands of meta-RL. Each is a thin call of a public function."""

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jaxsaerl
from jaxsaerl.cli.commands import print_summary
from jaxsaerl.cli.options import Parser
from jaxsaerl.policies.saved import policy_file
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.meta_testing import parse_goal
from jaxsaerl.settings import goal_search
from jaxsaerl.settings.launch import DeviceSettings, LaunchSettings
from jaxsaerl.settings.meta import GROUPS, AdaptSettings, MetaTestSettings

_MOST_ROWS = 12


def meta_train(arguments: Sequence[str]) -> None:
    parser = Parser(
        "meta-train",
        "Train a policy that adapts to a new task. goal-search adapts in about ten episodes. maml "
        "adapts by gradient steps, and esnps also trains a specialist for each part of the goals.",
        usage="%(prog)s goal-search --tasks FAMILY --frames N [options]\n"
        "       %(prog)s maml|esnps --tasks FAMILY --iterations N [options]",
    )
    parser.add_argument("algorithm", metavar="ALGORITHM", help=argparse.SUPPRESS)
    parser.add_run_folder()
    searches = goal_search.NAME in arguments
    groups = (*(goal_search.GROUPS if searches else GROUPS), LaunchSettings)
    parser.add_settings(groups, preset=goal_search.PRESET if searches else None)
    # The other budget is read only to say whose it is.
    parser.add_argument("--iterations" if searches else "--frames", help=argparse.SUPPRESS)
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


def adapt(arguments: Sequence[str]) -> None:
    parser = Parser("adapt", "Adapt a meta-trained run to one task, and save the best policy.")
    parser.add_argument("folder", metavar="DIR", help="The run's folder.")
    parser.add_argument("--goal", metavar="X[,Y]", help="A task of the run's family.")
    parser.add_argument("--env", metavar="NAME", help="Or, for goal-search, any environment.")
    parser.add_argument("--out", metavar="FILE.npz", help="By default adapted.npz in DIR.")
    parser.add_own_parts("tasks")
    parser.add_settings((AdaptSettings, DeviceSettings))
    values = parser.read(arguments)
    out = policy_file(values.pop("out", RunFolder(values["folder"]).path / "adapted.npz"))
    if "goal" in values:
        values["goal"] = parse_goal(values["goal"])
    policy = jaxsaerl.adapt(**values)
    policy.save(out)
    before, after = policy.returns[0], policy.returns[policy.step]
    print(f"return  {after:.2f}, from {before:.2f} before adapting")
    print(f"cost    {policy.episodes:,} episodes, {policy.frames:,} frames")
    print(f"policy  {out}")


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
        f"{result['episodes']:,} episodes, {result['frames']:,.0f} frames",
    ]
    if result.get("oracle_return") is not None:
        lines.append(f"a step is one episode. With the goal known: {result['oracle_return']:.2f}")
    if "tuning" in result:
        frames = result["tuning"]["frames"]
        lines.append(f"later rate {result['later_rate']:g}, tuned with {frames:,} frames in all")
    if result["blown_up"]:
        lines.append(f"episodes that blew up and are left out: {result['blown_up']}")
    return "\n".join(lines)
