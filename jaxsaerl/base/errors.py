"""Errors whose message is all that the user needs."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_CHOICES_SHOWN = 8


class InputError(ValueError):
    """The input is wrong. The message names the cause and the fix; the command line exits 2."""


class RunError(RuntimeError):
    """A run cannot go on, and keeps its last whole step. The command line exits 1."""


def nearest(name: object, choices: Iterable[str]) -> str:
    """The choice that is most like `name`, whatever their case. There must be one."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    return by_lower_case[get_close_matches(str(name).lower()[:100], by_lower_case, 1, cutoff=0)[0]]


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is none of `choices`, with the nearest one."""
    choices = list(choices)
    message = f"unknown {kind} {name!r}. Did you mean {nearest(name, choices)!r}?"
    if 1 < len(choices) <= _MOST_CHOICES_SHOWN:
        message += f" Choose from: {', '.join(choices)}."
    return InputError(message)
