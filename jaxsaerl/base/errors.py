"""Errors whose message is all that the user needs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_MOST_CHOICES_SHOWN = 8


class InputError(ValueError):
    """The input is wrong. The message names the cause and the fix; the command line exits 2."""


class RunError(RuntimeError):
    """A run cannot go on, and keeps its last whole step. The command line exits 1."""


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """An exception from a user's code, as an InputError that says `what` happened."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{what}: {type(error).__name__}: {cause}") from error


def nearest(name: object, choices: Iterable[str]) -> str | None:
    """The choice that is most like `name`, whatever their case, if any is much like it."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    found = get_close_matches(str(name).lower()[:100], by_lower_case, 1)
    return by_lower_case[found[0]] if found else None


def unknown(
    kind: str, name: object, choices: Iterable[str], meant: str | None = None
) -> InputError:
    """The error for a name that is none of `choices`, with the nearest or the one it `meant`."""
    choices, message = list(choices), f"unknown {kind} {name!r}."
    if meant := meant or nearest(name, choices):
        message += f" Did you mean {meant!r}?"
    if 1 < len(choices) <= _MOST_CHOICES_SHOWN:
        message += f" Choose from: {', '.join(choices)}."
    return InputError(message)
