"""How a setting is read and checked, the same from Python, the command line and config.json.

A field's annotation is its rule: an `int` is a count of at least 1, a `float` is finite and
above 0, a `Literal` is a choice, and `Annotated[..., Range(...)]` sets other bounds.
"""

import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from decimal import Decimal
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.settings.own import OWN_SETTINGS, is_own

_COUNT = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?) ?([kmbg]?)", re.ASCII)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_EXPONENTS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9}


@dataclass(frozen=True)
class Range:
    """Inclusive bounds on a number."""

    low: float
    high: float = math.inf


# Settings become 32-bit numbers on the device; only frame budgets stay on the host.
_DEFAULT_RANGES = {int: Range(1, 2**31 - 1), float: Range(1e-30, 1e30)}
AUTO: Any = None
"""The default of a setting that is chosen once the environment is known."""
# These only scale numbers, so a sweep can trace them. All others decide shapes or programs.
RATES = (
    *("learning_rate", "step_size", "actor_rate", "step_size_rate", "diversity_weight"),
    *("discount", "target_rate", "target_entropy", "final_epsilon", "exploration_fraction"),
    *("gae_lambda", "entropy_weight", "value_weight", "clip_range", "max_gradient_norm"),
)
Seed = Annotated[int, Range(0, 2**32 - 1)]
Count = Annotated[int, Range(0, 2**31 - 1)]
Frames = Annotated[int, Range(1, 10**18)]


def flag(name: str) -> str:
    """A setting's name as the command line spells it."""
    return "--" + name.replace("_", "-")


def parse_count(text: str) -> int | None:
    """The whole number that `10M`, `1e7`, `10_000_000` or `0.1B` means, or None."""
    text = text.strip().lower().replace("_", "")
    match = _COUNT.fullmatch(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
    if not match:
        return None
    value = Decimal(match[1]).scaleb(_EXPONENTS[match[2]])
    return int(value) if value == value.to_integral_value() else None


def short_count(value: float) -> str:
    """Such as 950, 62.2k or 1B."""
    value = float(f"{value:.3g}")
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def short_score(value: float, decimals: int) -> str:
    """With so many decimals, unless they would show a small value as 0."""
    return f"{value:.3g}" if 0 < abs(value) < 10 ** (1 - decimals) else f"{value:.{decimals}f}"


def _number(kind: type, value: Any) -> Any:
    """`value` as an int or float, or None if it is no such number."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return None
    if kind is int:
        return parse_count(str(value))
    try:
        return float(value)
    except (ValueError, OverflowError):
        return None


def _check_number(name: str, kind: type, value: Any, bounds: Range | None) -> Any:
    number, within = _number(kind, value), bounds or _DEFAULT_RANGES[kind]
    if number is not None and within.low <= number <= within.high and number != math.inf:
        return number
    if number is not None and within.high < number < math.inf:
        wanted = f"at most {within.high:,}"
    elif kind is int:
        wanted = f"a whole number of at least {within.low}"
        wanted += ", such as 50000, 1e7 or 10M" if name.endswith("frames") else ""
    else:
        wanted = f"a finite number {f'of at least {within.low}' if bounds else 'above 0'}"
    raise InputError(f"{flag(name)} must be {wanted}, not {value!r}.")


def check(name: str, rule: Any, value: Any) -> Any:
    """`value` in the type that the annotation `rule` asks for, or an InputError."""
    if name in OWN_SETTINGS and is_own(value):
        return value
    if any(kind.__name__ == "Tracer" for kind in type(value).__mro__):
        if name in RATES:
            return value
        raise InputError(f"{name} must be static. These may be traced: {', '.join(RATES)}.")
    if hasattr(value, "item") and getattr(value, "shape", None) == ():
        value = value.item()
    origin, parts, bounds = get_origin(rule), get_args(rule), None
    if origin in (Union, UnionType):
        (inner,) = (part for part in parts if part is not NoneType)
        return None if value is None else check(name, inner, value)
    if origin is Literal:
        choice = "none" if value is None else str(value).strip().lower().replace("_", "-")
        if choice not in parts:
            raise unknown(flag(name), value, parts)
        return choice
    if origin is tuple:
        several = isinstance(value, Sequence) and not isinstance(value, str)
        return tuple(check(name, parts[0], item) for item in (value if several else [value]))
    if origin is Annotated:
        rule, bounds = parts[:2]
    if rule in (int, float):
        return _check_number(name, rule, value, bounds)
    if not isinstance(value, rule):
        raise InputError(f"{flag(name)} must be of type {rule.__name__}, not {value!r}.")
    return value


@cache
def _rules(group: type) -> dict[str, Any]:
    return get_type_hints(group, include_extras=True)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings, checked field by field when it is made."""

    def __post_init__(self) -> None:
        rules = _rules(type(self))  # type: ignore[arg-type]
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not field.default:
                object.__setattr__(self, field.name, check(field.name, rules[field.name], value))

    def filled(self, standard: Mapping[str, Any]) -> Self:
        """With the `standard` values of the settings that it leaves open."""
        return replace(self, **{k: v for k, v in standard.items() if getattr(self, k, 0) is None})

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """The group made from its own names among `values`."""
        for field in fields(cls):
            if field.default is MISSING and field.name not in values:
                raise InputError(f"{flag(field.name)} is required.")
        return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})


def names(*groups: type[Settings]) -> list[str]:
    return [field.name for group in groups for field in fields(group)]


def refuse_unknown(values: Mapping[str, Any], *groups: type[Settings]) -> None:
    """Raise for a name in `values` that none of the groups has."""
    known = names(*groups)
    for name in values:
        if name not in known:
            raise unknown("setting", name, known)


def flatten(*groups: Settings) -> dict[str, Any]:
    """The groups' settings in one dictionary, as JSON gives them back."""
    return {
        name: list(value) if isinstance(value, tuple) else value
        for group in groups
        for name, value in vars(group).items()
    }
