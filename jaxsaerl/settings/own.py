"""The user's own parts, which stand among the settings as "custom:NAME".

Only a part that is given in this call carries code. The same name, read from a run's files, is
plain text, so opening a run can never import or call anything.
"""

import ast
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial, reduce
from importlib import import_module, util
from pathlib import Path
from typing import Any, Self

from jaxsaerl.errors import InputError
from jaxsaerl.settings.catalogue import SIMULATORS

CUSTOM = "custom:"
OWN_SETTINGS = ("env", "network", "embedding", "surrogate", "tasks")
_REFERENCE = re.compile(r"([^:()]+):([\w.]+)(\(.*\))?", re.DOTALL)


class Own(str):
    """A part's name, with the function of no arguments that makes it."""

    make: Callable[[], Any]

    @classmethod
    def of(cls, name: str, make: Callable[[], Any]) -> Self:
        own = cls(CUSTOM + name.removeprefix(CUSTOM))
        own.make = make
        return own


def is_own(name: Any) -> bool:
    return isinstance(name, str) and name.startswith(CUSTOM)


def _arguments(text: str, call: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        node: Any = ast.parse(f"f{call}", mode="eval").body
        if not isinstance(node.func, ast.Name) or not all(word.arg for word in node.keywords):
            raise ValueError(call)
        named = {word.arg: ast.literal_eval(word.value) for word in node.keywords}
        return [ast.literal_eval(value) for value in node.args], named
    except (SyntaxError, ValueError, AttributeError, TypeError):
        raise InputError(
            f"the arguments in {text!r} must be plain values, as in module:function(size=3, "
            "mode='hard')."
        ) from None


def _locate(module: str) -> str | None:
    """The importable name of a module or a .py file, or None if there is none."""
    file = Path(module)
    folder = file.parent if file.suffix == ".py" else Path()
    name = file.stem if file.suffix == ".py" else module
    if not all(map(str.isidentifier, name.split("."))):
        return None
    # The installed command, unlike `python`, does not look in the working folder.
    if (place := str(folder.absolute())) not in sys.path:
        sys.path.append(place)
    top = name.partition(".")[0]
    return name if top in sys.modules or util.find_spec(top) else None


def _call(module: str, path: str, values: list[Any], named: dict[str, Any]) -> Any:
    found: Any = reduce(getattr, path.split("."), import_module(module))
    return found(*values, **named) if values or named or _makes(found) else found


def _makes(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, type | partial)


def _same(value: Any) -> Any:
    return value


def _adopted(setting: str, value: Any) -> Any:
    if isinstance(value, str):
        match = _REFERENCE.fullmatch(value.strip())
        if not match or is_own(value) or match[1].strip().lower() in SIMULATORS:
            return value
        if not (module := _locate(match[1])):
            if setting == "env" and not match[3] and "." not in match[1]:
                return value  # More likely a simulator's name, mistyped.
            raise InputError(f"--{setting} {value!r}: there is no module {match[1]!r} here.")
        values, named = _arguments(value, match[3] or "()")
        return Own.of(value.strip(), partial(_call, module, match[2], values, named))
    if value is None or isinstance(value, int | float | list | dict | Path):
        return value  # For the setting's own check to judge.
    named = value[0] if isinstance(value, tuple) and value else getattr(value, "func", value)
    name = getattr(named, "__name__", type(named).__name__)
    return Own.of(name, value if _makes(value) else partial(_same, value))


def adopt(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with each object, factory and `module:function` among its parts as an `Own`."""
    values = {k: _adopted(k, v) if k in OWN_SETTINGS else v for k, v in given.items()}
    if isinstance(tasks := values.get("tasks"), Own):  # A family has a name of its own.
        family = part("tasks", tasks, "simulator", "name")
        values["tasks"] = Own.of(str(family.name), partial(_same, family))
    return values


def supply(saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Saved settings, with the code of the parts that are `given` again."""
    values = dict(saved)
    for setting, value in adopt(given).items():
        if value is None:
            continue
        before = saved.get(setting)
        agrees = setting != "tasks" or value == before
        if not (is_own(before) and isinstance(value, Own) and agrees):
            had = f"was trained with --{setting} {before}" if before else f"has no --{setting}"
            mend = "Give that part again" if is_own(before) else "Leave it out"
            raise InputError(f"this run {had}, not {value}. {mend}.")
        values[setting] = Own.of(str(before), value.make)
    return values


def part(setting: str, name: Any, *members: str) -> Any:
    """The object that `name` stands for, which must have these `members`."""
    shown = repr(name.removeprefix(CUSTOM))
    if not isinstance(name, Own):
        raise InputError(
            f"this run's {setting}, {shown}, is your own code, which a run never loads. Give it "
            f"again: `{setting}=...` in Python, or --{setting} module:function."
        )
    try:
        made = name.make()
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"--{setting} {shown} could not be made: {type(error).__name__}: {error}"
        ) from error
    if missing := [member for member in members if not hasattr(made, member)]:
        raise InputError(
            f"--{setting} {shown} gives a {type(made).__name__}, which has no {missing[0]!r}. It "
            f"needs {', '.join(members)}."
        )
    return made
