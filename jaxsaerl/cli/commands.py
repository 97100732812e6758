"""The commands. Each parses its options, calls a public function, and prints the result."""

import argparse
import json
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import jaxsaerl
from jaxsaerl.base.errors import InputError, RunError
from jaxsaerl.base.files import policy_file
from jaxsaerl.cli.options import META, CommandParser, overview
from jaxsaerl.deploy.film import FilmSettings
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.job import FREE
from jaxsaerl.runs.meta_testing import parse_goal
from jaxsaerl.settings import goal_search
from jaxsaerl.settings.algorithms import ALGORITHMS
from jaxsaerl.settings.environment import EnvSettings, PolicySettings
from jaxsaerl.settings.fields import names, short_score
from jaxsaerl.settings.listing import built_in_studies
from jaxsaerl.settings.meta import GROUPS, AdaptSettings, MetaTestSettings
from jaxsaerl.settings.own import OWN_SETTINGS
from jaxsaerl.settings.run import (
    DeviceSettings,
    EliteSettings,
    LaunchSettings,
    LocalSettings,
    RunSettings,
)

_MOST_ROWS = 12


def _score(value: float | None) -> str:
    return "not finite" if value is None else short_score(value, 2)


def _print_summary(summary: Mapping[str, Any]) -> None:
    if "runs" in summary:
        for run in summary["runs"]:
            _print_summary(run)
        return
    print(f"test return  {_score(summary['test_return'])}")
    print(
        f"trained      {summary['frames']:,} frames in {summary['steps']:,} steps and "
        f"{summary['seconds']:,.1f} s ({summary['frames_per_second']:,.0f} frames/s)"
    )
    note = "" if summary["finished"] else " (stopped on time; `jaxsaerl resume` goes on)"
    print(f"run          {summary['folder']}{note}")


def train(arguments: Sequence[str]) -> None:
    # Help shows a named algorithm's own options. Parsing takes all, to say whose a stray one is.
    own = ALGORITHMS.get(arguments[0]) if {"-h", "--help"} & {*arguments} else None
    rows = "".join(f"\n  {name:<13}{x.config.__doc__}" for name, x in ALGORITHMS.items())
    listing = (
        f"Train a policy. ALGORITHM is one of:{rows}\n\n"
        "`jaxsaerl train ALGORITHM --help` starts with that algorithm's common options."
    )
    parser = CommandParser(
        "train",
        overview(arguments[0]) if own else listing,
        usage="%(prog)s ALGORITHM --env NAME --frames N [options]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("algorithm", metavar="ALGORITHM", help=argparse.SUPPRESS)
    parser.add_new_folder()
    groups = (
        group
        for entry in ([own] if own else ALGORITHMS.values())
        for group in entry.config.groups()
    )
    preset = own.config.preset if own else {}
    parser.add_settings((*dict.fromkeys(groups), LaunchSettings), preset=preset)
    _print_summary(jaxsaerl.train(**parser.read(arguments)))


def meta_train(arguments: Sequence[str]) -> None:
    rows = "".join(f"\n  {name:<13}{about}" for name, (about, _) in META.items())
    listing = f"Train on a family of tasks. ALGORITHM is one of:{rows}"
    parser = CommandParser(
        "meta-train",
        next((overview(name) for name in arguments[:1] if name in META), listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        usage="%(prog)s goal-search --tasks FAMILY --frames N [options]\n"
        "       %(prog)s maml|esnps --tasks FAMILY --iterations N [options]",
    )
    parser.add_argument("algorithm", metavar="ALGORITHM", help=argparse.SUPPRESS)
    parser.add_new_folder()
    # A later one may be a folder's name.
    searches = next((name for name in arguments if name in META), None) == goal_search.NAME
    groups = (*(goal_search.GROUPS if searches else GROUPS), LaunchSettings)
    parser.add_settings(groups, preset=goal_search.PRESET if searches else None)
    # The other budget is read only to say whose it is.
    parser.add_argument("--iterations" if searches else "--frames", help=argparse.SUPPRESS)
    _print_summary(jaxsaerl.meta_train(**parser.read(arguments)))


def resume(arguments: Sequence[str]) -> None:
    parser = CommandParser(
        "resume", "Continue a run from its last checkpoint, or extend its budget."
    )
    parser.add_folder()
    parser.add_argument("--frames", metavar="N", help="Change the budget to this many in all.")
    parser.add_argument("--iterations", metavar="N", help="The same, for meta-training.")
    parser.add_argument("--max-seconds", metavar="X", help="Stop after this much more training.")
    parser.add_own_parts("algorithm", *OWN_SETTINGS)
    parser.add_settings((EnvSettings, RunSettings, EliteSettings), only=FREE)
    parser.add_settings((LaunchSettings,), only={*names(LaunchSettings)} - {"seeds_at_once"})
    _print_summary(jaxsaerl.resume(**parser.read(arguments)))


def evaluate(arguments: Sequence[str]) -> None:
    parser = CommandParser(
        "evaluate",
        "Play a run's policy on episodes that training never saw. The environment and its protocol "
        "are the run's, but for the options that you give.",
    )
    parser.add_folder()
    parser.add_argument("--episodes", metavar="N", help="How many. Default: 30.")
    parser.add_json()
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
        means = f"{_score(value['last'])} at the end, {_score(value['sum'])} in all"
        some = value["episodes"] < len(result["returns"])
        print(f"info {name!r}: {means}" + f", in the {value['episodes']} episodes with it" * some)


def meta_test(arguments: Sequence[str]) -> None:
    parser = CommandParser("meta-test", "Adapt a meta-trained run to held-out tasks.")
    parser.add_folder()
    parser.add_json()
    parser.add_own_parts("tasks")
    parser.add_settings((MetaTestSettings, DeviceSettings))
    values = parser.read(arguments)
    as_json = values.pop("json", False)
    result = jaxsaerl.meta_test(**values)
    print(json.dumps(result) if as_json else _adaptation_table(result))


def _estimate(mean: float | None, interval: float | None) -> str:
    if mean is None:
        return "not finite"
    return f"{mean:.2f}" if interval is None else f"{mean:.2f} ± {interval:.2f}"


def _adaptation_table(result: Mapping[str, Any]) -> str:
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


def adapt(arguments: Sequence[str]) -> None:
    parser = CommandParser(
        "adapt", "Adapt a meta-trained run to one task, and save the best policy."
    )
    parser.add_folder()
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


def render(arguments: Sequence[str]) -> None:
    parser = CommandParser(
        "render",
        "Make a GIF or an MP4 of a run's policy on a test episode, with no display. A meta-trained "
        "run is shown before and after it adapts to a goal.",
        usage="%(prog)s DIR [options]",
    )
    parser.add_folder()
    parser.add_argument(
        "--out", metavar="FILE", help="A .gif, or with ffmpeg a .mp4. Default: DIR/policy.gif."
    )
    parser.add_argument(
        "--goal",
        metavar="X[,Y]",
        help="What a meta-trained run adapts to. By default one near the top of its range. On the "
        "direction families 0 means backward, and 2 forward.",
    )
    parser.add_own_parts("network", "tasks")
    groups = (FilmSettings, EnvSettings, AdaptSettings, DeviceSettings)
    parser.add_settings(groups, only={*names(*groups)} - {"devices"})
    parser.add_settings((PolicySettings,), only={"sample_actions"})
    result = jaxsaerl.render(**parser.read(arguments))
    scores = ["not finite" if value is None else f"{value:.2f}" for value in result["returns"]]
    if "goal" in result:
        scores = [f"{scores[0]} before adapting to the goal {result['goal']}", f"{scores[1]} after"]
    print(f"return  {', and '.join(scores)}")
    print(f"film    {result['path']} ({result['pictures']:,} pictures)")


def export(arguments: Sequence[str]) -> None:
    parser = CommandParser("export", "Write a policy as an ONNX model, which runs without JAX.")
    parser.add_argument("path", metavar="DIR", help="A run's folder, or a policy's .npz file.")
    parser.add_argument("--out", metavar="FILE.onnx", help="By default policy.onnx in DIR.")
    result = jaxsaerl.export(**parser.read(arguments))
    for side in ("inputs", "outputs"):
        print(f"{side:<9}{', '.join(f'{name} {shape}' for name, shape in result[side].items())}")
    print(f"model    {result['path']}")


def study(arguments: Sequence[str]) -> None:
    parser = CommandParser(
        "study", "Run a grid of runs, and report on it. The same command goes on."
    )
    parser.add_argument(
        "name", metavar="NAME|FILE.toml", help=f"One of {', '.join(built_in_studies())}."
    )
    parser.add_argument("--out", metavar="DIR", help="The study's folder; by default runs/NAME.")
    parser.add_argument("--scale", metavar="smoke|laptop|overnight|paper", help="Default: laptop.")
    parser.add_argument("--part", metavar="I/N", help="Do only this share, from 1/N to N/N.")
    parser.add_argument("--dry-run", action="store_true", help="List the runs and their frames.")
    parser.add_json()
    parser.add_settings((LocalSettings,))
    values = parser.read(arguments)
    as_json = values.pop("json", False)
    result = jaxsaerl.study(**values)
    runs, failures = result["runs"], result["failures"]
    if as_json:
        print(json.dumps(result))
    else:
        _print_runs(runs if values.get("dry_run") else ())
        done = sum(run["finished"] for run in runs)
        print(f"{len(runs):,} runs of {result['frames']:,} frames in all; {done:,} finished")
        if result["report"]:
            print(f"report  {result['report']}")
    if failures:
        raise RunError(
            f"{len(failures)} of the runs failed. The same command tries them again. The first is "
            f"{failures[0]['folder']}: {failures[0]['error']}"
        )


def _print_runs(runs: Sequence[Mapping[str, Any]]) -> None:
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


def report(arguments: Sequence[str]) -> None:
    parser = CommandParser(
        "report", "Write tables, figures and one HTML page about runs or studies."
    )
    parser.add_argument(
        "paths",
        metavar="DIR",
        nargs="+",
        help="A run's folder, a folder with runs below it, or a study's study-NAME.json.",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="The report's folder. By default report/ under the one DIR given, or else here.",
    )
    parser.add_argument(
        "--target",
        metavar="[ENV=]X",
        action="append",
        help="The score to time runs to; repeat ENV=X for each environment. By default 90%% of "
        "the way from random play to the best mean final score.",
    )
    parser.add_argument(
        "--target-from", metavar="LABEL", help="Take this label's mean final score as the target."
    )
    parser.add_argument(
        "--floors",
        action="store_true",
        help="Measure random play and constant actions where no run has them yet.",
    )
    parser.add_argument(
        "--controller",
        metavar="MODULE:FUNCTION",
        action="append",
        help="Play your function from an observation to an action, and show it as a row.",
    )
    parser.add_own_parts("env")
    values = parser.read(arguments)
    values["controllers"] = {name: name for name in values.pop("controller", ())}
    if "target" in values:
        values["target"] = _target(values["target"])

    result = jaxsaerl.report(*values.pop("paths"), **values)
    for warning in result["warnings"]:
        print(f"jaxsaerl: warning: {warning}", file=sys.stderr)
    print(f"runs    {result['runs']:,}")
    print(f"page    {result['page']}")
    print(f"folder  {result['folder']}")


def _target(words: Sequence[str]) -> Any:
    """One score, or a score by environment, still as text."""
    scores = {env: score for env, _, score in (word.rpartition("=") for word in words)}
    if len(scores) < len(words) or ("" in scores and len(scores) > 1):
        raise InputError(
            "--target gives an environment two scores. Give one --target X, or one "
            "--target ENV=X for each environment."
        )
    return scores.get("", scores)


def list_names(arguments: Sequence[str]) -> None:
    parser = CommandParser("list", "List the algorithms, their parts and the environments.")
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
