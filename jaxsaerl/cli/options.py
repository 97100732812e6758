"""Command-line options from settings: a field's docstring is its help, and its rule its check."""

import argparse
import ast
import inspect
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import MISSING, fields
from functools import cache
from itertools import pairwise
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.settings.algorithms import ALGORITHMS, Config
from jaxsaerl.settings.fields import flag
from jaxsaerl.settings.learner import GradientSettings, OffPolicySettings, PopulationSettings
from jaxsaerl.settings.search import SearchSettings, SurrogateSettings

_NEGATIVE = re.compile(r"-([\d.]|inf|nan)", re.IGNORECASE)


class CommandParser(argparse.ArgumentParser):
    """Raises InputError, and leaves values as text for the settings to read.

    An option that is not given is absent from the result, so the public function's default holds.
    """

    def __init__(self, command: str, description: str, **kwargs: Any) -> None:
        super().__init__(
            prog=f"jaxsaerl {command}",
            description=description,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,  # A later option must not break a script that abbreviates.
            **kwargs,
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        known = [name for action in self._actions for name in action.option_strings]
        words: list[str] = []
        for word in arguments:
            name, equals, value = word.partition("=")
            if name.startswith("--") and name != "--":
                if name.replace("_", "-") not in known:
                    raise unknown("option", name, known)
                word = name.replace("_", "-") + equals + value
            # argparse would take -5M for an option, and hide what is really wrong with it.
            if words and words[-1] in known and _NEGATIVE.match(word):
                words[-1] += f"={word}"
            else:
                words.append(word)
        return vars(self.parse_args(words))

    def add_settings(
        self,
        groups: Iterable[Any],
        only: Container[str] | None = None,
        preset: Mapping[str, Any] | None = None,
    ) -> None:
        """A setting that an earlier group has added is passed over."""
        for group in groups:
            title = (group.__doc__ or "").splitlines()[0].rstrip(".")
            section, docs = self.add_argument_group(title), field_docs(group)
            rules = get_type_hints(group)
            for field in (x for x in fields(group) if x.metadata.get("option", True)):
                if flag(field.name) in self._option_string_actions or (
                    only and field.name not in only
                ):
                    continue
                text = docs.get(field.name, "")
                default = (preset or {}).get(field.name, field.default)
                if default not in (None, MISSING):
                    shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
                    text += f" Default: {shown}."
                section.add_argument(
                    flag(field.name),
                    required=default is MISSING and not only,
                    help=text.replace("%", "%%"),
                    **_form(rules[field.name]),
                )

    def add_own_parts(self, *settings: str) -> None:
        for name in settings:
            self.add_argument(
                flag(name), metavar="MODULE:FUNCTION", help="Yours, if the run has one."
            )

    def add_folder(self) -> None:
        self.add_argument("folder", metavar="DIR", help="The run's folder.")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="Print one JSON object.")

    def add_new_folder(self) -> None:
        self.add_argument("--out", metavar="DIR", help="The run's folder; by default under runs/.")
        self.add_argument("--seeds", metavar="A-B", help="Many, such as 0-31: each in DIR/seedS.")
        self.add_argument(
            "--resume-if-exists",
            action="store_true",
            help="Continue the folder's run if it has one, so that a job can repeat its command.",
        )


@cache
def field_docs(group: Any) -> dict[str, str]:
    docs = {}
    for cls in (x for x in reversed(group.__mro__) if x not in (object, tuple)):
        (definition,) = ast.parse(inspect.getsource(cls)).body
        for field, after in pairwise(ast.iter_child_nodes(definition)):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                docs[ast.unparse(field.target)] = ast.literal_eval(after.value)
    return docs


def _form(rule: Any) -> dict[str, Any]:
    """How argparse should take a setting of this type."""
    if type(None) in get_args(rule):
        rule = get_args(rule)[0]
    if rule is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(rule) is Literal:
        choices = "|".join(get_args(rule))
        return {"metavar": choices if len(choices) < 60 else "NAME"}
    if get_origin(rule) is tuple:
        return {"nargs": "*", **_form(get_args(rule)[0])}
    return {"metavar": {int: "N", float: "X"}.get(rule, "NAME")}


_LEARNER = {
    "--learning-rate X": "The learning rate at the start. It falls during the run.",
    "--num-envs N": "How many copies of the environment play at once.",
}
_POPULATION = {"--population N": "How many policies each generation tries."}
# An algorithm shows those of each group of settings that it has.
_COMMON: dict[type, dict[str, str]] = {
    Config: {
        "--env NAME": "The task, such as Pendulum-v1. See `jaxsaerl list`.",
        "--frames N": "How long to train, in environment steps, such as 100k.",
        "--out DIR": "The folder for the run. By default one under runs/.",
        "--seed N": "The random seed.",
        "--seeds A-B": "Train one run for each seed, such as 0-4.",
        "--test-every N": "Also test the policy every N frames.",
        "--hidden N ...": "The widths of the policy's layers, such as 64 64.",
    },
    OffPolicySettings: _LEARNER,
    GradientSettings: _LEARNER | {"--entropy-weight X": "How strongly exploration is rewarded."},
    PopulationSettings: _POPULATION
    | {"--population-share X": "Give evolution a fixed share of the frames, from 0 to 1."},
    SearchSettings: _POPULATION
    | {
        "--step-size X": "How far a mutation moves the weights, at the start.",
        "--search NAME": "The evolution strategy, such as snes or cma-es.",
    },
    SurrogateSettings: {"--surrogate NAME": "What predicts a policy's return, or none."},
}

_TASKS = {"--tasks NAME": "The family of tasks, such as navigation."}
_RUN = {name: _COMMON[Config][name] for name in ("--out DIR", "--seed N", "--seeds A-B")}
_BODY = {"--physics NAME": "What moves the cheetah and the ant: brax or mujoco."}
_MAML = {
    "--iterations N": "How long to train, in meta-updates, such as 100.",
    "--meta-batch N": "How many tasks each meta-update uses.",
    "--rollouts N": "How many episodes each gradient step plays.",
    "--inner-rate X": "The learning rate with which a policy adapts.",
}
_SPECIALISTS = {"--warm-start N": "Train each specialist for N iterations, from its parent."}
_FRAMES = {name: _COMMON[Config][name] for name in ("--frames N", "--test-every N")}
META = {
    "goal-search": ("a policy that adapts in about ten episodes", _FRAMES | _LEARNER),
    "maml": ("a policy that adapts in a few gradient steps", _MAML),
    "esnps": ("maml, with a specialist for each part of the goals", _MAML | _SPECIALISTS),
}


def overview(algorithm: str) -> str:
    if algorithm in META:
        about, own = META[algorithm]
        groups = [_TASKS, own, _RUN, _BODY]
    else:
        config = ALGORITHMS[algorithm].config
        about = str(config.__doc__)
        groups = [options for group, options in _COMMON.items() if issubclass(config, group)]
    rows = "".join(f"\n  {name:<22}{words}" for x in groups for name, words in x.items())
    return (
        f"{algorithm} is {about}.\n\ncommon options:{rows}\n\n"
        "Only the first two are needed. Every option follows, with its default."
    )
