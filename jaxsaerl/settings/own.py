"""The user's own parts, which stand among the settings as "custom:NAME".

Only a part that is given in this call carries code. The same name, read from a run's files, is
plain text, so opening a run can never import or call anything.
"""

import copy
import inspect
import logging
import os
import re
import shlex
import sys
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial, reduce
from importlib import import_module, util
from pathlib import Path
from typing import Any, Self

from jaxsaerl.base.errors import InputError, blaming
from jaxsaerl.settings.catalogue import SIMULATORS, parse_arguments

CUSTOM = "custom:"
OWN_SETTINGS = ("env", "network", "embedding", "surrogate", "optimizer", "tasks")
_REFERENCE = re.compile(r"([^:()]+):([\w.]+)(\(.*\))?", re.DOTALL)
_REGISTERED = re.compile(r"(gymnasium:)?([\w.]+):([\w./-]+)(\(.*\))?", re.DOTALL)
_logger = logging.getLogger("jaxsaerl")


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


def _locate(module: str) -> str | None:
    """The name of an importable module or the whole path of a .py file, if there is one."""
    file = Path(module).absolute() if module.endswith(".py") else None
    if not (file.is_file() if file else all(map(str.isidentifier, module.split(".")))):
        return None
    # The installed command, unlike `python`, does not look in the working folder.
    if (place := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(place)
    if file:
        return str(file)
    top = module.partition(".")[0]
    return module if top in sys.modules or util.find_spec(top) else None


@cache
def _load(file: str) -> Any:
    """Under a name of its own, since two files may share theirs with each other or a library."""
    spec: Any = util.spec_from_file_location(f"own_{zlib.crc32(os.fsencode(file))}", file)
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _find(module: str, path: str) -> Any:
    loaded = _load(module) if module.endswith(".py") else import_module(module)
    return reduce(getattr, path.split("."), loaded)


def _call(module: str, path: str, values: list[Any], named: dict[str, Any]) -> Any:
    found = _find(module, path)
    if takes_rngs(found):
        return partial(found, *values, **named)
    if values or named or _makes(found):
        return found(*values, **named)
    # Episodes in play must not share one environment.
    return copy.deepcopy(found) if hasattr(found, "observation_space") else found


def _makes(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, type | partial)


def takes_rngs(value: Any) -> bool:
    """Whether it makes an NNX module, and so is called later, once for each random key."""
    with suppress(TypeError, ValueError):  # A built-in has no signature.
        made = getattr(value, "func", value)
        made_by = inspect.getattr_static(made, "__init__") if isinstance(made, type) else made
        return _makes(value) and "rngs" in inspect.signature(made_by).parameters
    return False


def _same(value: Any) -> Any:
    return value


def _make_registered(module: str, name: str, values: list[Any], named: dict[str, Any]) -> Any:
    options = {"disable_env_checker": True, **named}
    return import_module("gymnasium").make(f"{module}:{name}", *values, **options)


def _registered(text: str) -> Own | None:
    """Gymnasium's module:ID. It runs that module, so it is a part of the user's own."""
    match = _REGISTERED.fullmatch(text.strip())
    if not match or is_own(text) or match[2].lower() in SIMULATORS:
        return None
    prefix, module, name, call = match.groups()
    if not prefix and not (re.search(r"-v\d+$", name) and _locate(module)):
        return None
    if not _locate(module):
        raise InputError(f"--env {text!r}: there is no module {module!r} here.")
    make = partial(_make_registered, module, name, *parse_arguments(text, call or "()"))
    return Own.of(text.strip(), make)


def _adopted(setting: str, value: Any) -> Any:
    if isinstance(value, str):
        if setting == "env" and (registered := _registered(value)):
            return registered
        match = _REFERENCE.fullmatch(value.strip())
        if not match or is_own(value) or match[1].strip().lower() in SIMULATORS:
            return value
        if not (module := _locate(match[1])):
            if setting == "env" and not match[3] and "." not in match[1]:
                return value  # More likely a simulator's name, mistyped.
            raise InputError(f"--{setting} {value!r}: there is no module {match[1]!r} here.")
        values, named = parse_arguments(value, match[3] or "()")
        return Own.of(value.strip(), partial(_call, module, match[2], values, named))
    if value is None or isinstance(value, int | float | list | dict | Path):
        return value  # For the setting's own check to judge.
    called = _makes(value) and not takes_rngs(value)
    return Own.of(_name_of(value), value if called else partial(_same, value))


def _name_of(value: Any) -> str:
    named = value[0] if type(value) is tuple and value else getattr(value, "func", value)
    return getattr(named, "__name__", type(named).__name__)


def adopt(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with each object, factory and `module:function` among its parts as an `Own`."""
    values = {k: _adopted(k, v) if k in OWN_SETTINGS else v for k, v in given.items()}
    if isinstance(tasks := values.get("tasks"), Own):  # A family has a name of its own.
        family = part("tasks", tasks, "simulator", "name")
        values["tasks"] = Own.of(str(family.name), partial(_same, family))
    return values


def function(option: str, given: Any) -> Callable:
    """A function that is given as itself or as module:function. It is not called."""
    match = _REFERENCE.fullmatch(given.strip()) if isinstance(given, str) else None
    if match and not match[3] and (module := _locate(match[1])):
        given = part(option, Own.of(given, partial(_find, module, match[2])))
    elif match and match[3]:
        given = part(option, _adopted(option, given))
    if not callable(given):
        raise InputError(f"--{option} must be a function, or module:function, not {given!r}.")
    return given


def algorithm(given: Any) -> Any:
    """A built-in algorithm's name as it is, and a factory or module:function as an `Own`."""
    if given is None or is_own(given) or (isinstance(given, str) and ":" not in given):
        return given
    factory = function("algorithm", given)
    name = given if isinstance(given, str) else _name_of(given)
    return Own.of(name.strip(), partial(_same, factory))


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
            fix = "Give that part again" if is_own(before) else "Leave it out"
            raise InputError(f"this run {had}, not {value}. {fix}.")
        pair = [str(name).removeprefix(CUSTOM) for name in (before, value)]
        if len({*pair}) > 1 and all(map(_REFERENCE.fullmatch, pair)):
            _logger.warning("This run was trained with --%s %s, and now has %s.", setting, *pair)
            before = value  # So that a resumed run's config.json is true.
        values[setting] = Own.of(str(before), value.make)
    return values


def part(setting: str, name: Any, *members: str) -> Any:
    """The object that `name` stands for, which must have these `members`."""
    shown = repr(name.removeprefix(CUSTOM))
    if not isinstance(name, Own):
        typed = name.removeprefix(CUSTOM)
        option = shlex.quote(typed) if ":" in typed else "module:function"
        raise InputError(
            f"this run's {setting}, {shown}, is your own code, which a run never loads. Give it "
            f"again: `{setting}=...` in Python, or --{setting} {option}."
        )
    with blaming(f"--{setting} {shown} could not be made"):
        made = name.make()
    if missing := [member for member in members if not hasattr(made, member)]:
        raise InputError(
            f"--{setting} {shown} gives a {type(made).__name__}, which has no {missing[0]!r}. It "
            f"needs {', '.join(members)}."
        )
    return made
