"""Short labels that keep apart whatever was run with different settings."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# Choices come first, because the settings whose defaults follow from them then need no mention.
_FIRST = ("method", "search", "surrogate", "embedding", "decoding", "network", "physics")


class Variant(NamedTuple):
    name: str
    env: str
    settings: Mapping[str, Any]


def distinguish(variants: Sequence[Variant]) -> list[str]:
    """Each one's name, with the fewest settings that tell it from its namesakes on its env."""
    namesakes: dict[tuple[str, str], list[Mapping[str, Any]]] = defaultdict(list)
    for name, env, settings in variants:
        namesakes[name, env].append(settings)
    telling = {place: _telling(group) for place, group in namesakes.items()}
    varied: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name, env, settings in variants:
        for key in telling[name, env]:
            varied[name][key].add(_shown(settings, key))
    shown: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (name, env), group in namesakes.items():
        for key, values in varied[name].items():
            # An environment that has only one of a sweep's values labels it as the others do.
            found = {_shown(settings, key) for settings in group}
            if key in telling[name, env] or (len(found) == 1 and found <= values):
                shown[name, env].append(key)
    return [
        " ".join([name, *(f"{key}={_shown(settings, key)}" for key in shown[name, env])])
        for name, env, settings in variants
    ]


def _telling(group: Sequence[Mapping[str, Any]]) -> list[str]:
    """Settings that between them split `group` as finely as all its settings do."""
    keys = dict.fromkeys([*_FIRST, *(key for settings in group for key in settings)])
    chosen: list[str] = []
    kinds: list[tuple[str, ...]] = [()] * len(group)
    for key in keys:
        finer = [(*kind, _shown(s, key)) for kind, s in zip(kinds, group, strict=True)]
        if len(set(finer)) > len(set(kinds)):
            chosen, kinds = [*chosen, key], finer
    return chosen


def _shown(settings: Mapping[str, Any], key: str) -> str:
    return spelt(settings.get(key), count=key.endswith("frames"))


def spelt(value: Any, count: bool = False) -> str:
    """A setting's value in few characters, but never rounded."""
    if value is None or isinstance(value, bool):
        return {None: "none", True: "on", False: "off"}[value]
    if isinstance(value, list):
        return "[" + ",".join(map(spelt, value)) + "]"
    if count and isinstance(value, int):
        for size, suffix in ((10**9, "B"), (10**6, "M"), (10**3, "k")):
            if value >= size and value % (size // 10) == 0:
                return f"{value / size:.15g}{suffix}"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)
