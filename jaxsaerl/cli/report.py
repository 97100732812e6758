"""The command that turns runs into tables, figures and a page."""

import sys
from collections.abc import Sequence
from typing import Any

from jaxsaerl.base.errors import InputError
from jaxsaerl.cli.options import Parser


def report(arguments: Sequence[str]) -> None:
    parser = Parser("report", "Write tables, figures and one HTML page about runs or studies.")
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

    from jaxsaerl.reports import report as write_report  # `--help` need not wait for it.

    result = write_report(*values.pop("paths"), **values)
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
