"""Errors that the user can mend."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_CHOICES_SHOWN = 8


class InputError(ValueError):
    """The input is wrong. The message names the cause and the mend; the command line exits 2."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is none of `choices`, with the nearest one."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(str(name).lower()[:100], by_lower_case, n=1, cutoff=0)
    message = f"unknown {kind} {name!r}."
    if nearest:
        message += f" Did you mean {by_lower_case[nearest[0]]!r}?"
    if 1 < len(by_lower_case) <= _MOST_CHOICES_SHOWN:
        message += f" Choose from: {', '.join(by_lower_case.values())}."
    return InputError(message)
