"""The algorithms by name, and all that can be checked of their settings without JAX."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from jaxsaerl.errors import InputError, unknown
from jaxsaerl.settings import evolution, gradient, meta
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.fields import Settings, flag, flatten, names, refuse_unknown
from jaxsaerl.settings.own import is_own
from jaxsaerl.settings.parts import Parts

DESCRIPTIONS = evolution.DESCRIPTIONS | gradient.DESCRIPTIONS
KINDS = {
    **dict.fromkeys(evolution.PRESETS, "evolution"),
    **dict.fromkeys(gradient.LEARNERS, "gradient"),
    **dict.fromkeys(meta.ALGORITHMS, "meta"),
}


def groups(algorithm: str) -> tuple[type[Settings], ...]:
    if KINDS[algorithm] == "gradient":
        return (*gradient.SHARED, gradient.LEARNERS[algorithm])
    return meta.GROUPS if KINDS[algorithm] == "meta" else evolution.GROUPS


@cache
def defaults(algorithm: str) -> dict[str, Any]:
    """Of `checked`, for the settings that have one."""
    values = checked(algorithm, {"env": "CartPole-v1", "frames": 1})
    return {name: value for name, value in values.items() if name not in ("env", "frames")}


def checked(algorithm: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """All the settings of `train`: the preset's under the given ones, with a canonical `env`."""
    if algorithm not in DESCRIPTIONS:
        raise unknown("algorithm", algorithm, DESCRIPTIONS)
    own = groups(algorithm)
    for name in given.keys() - names(*own):
        if takers := [other for other in DESCRIPTIONS if name in names(*groups(other))]:
            raise InputError(f"{flag(name)} is for {', '.join(takers)}, not {algorithm}.")
    refuse_unknown(given, *own)
    values = {**evolution.PRESETS.get(algorithm, {}), **given}
    values = flatten(*(group.pick(values) for group in own))
    if KINDS[algorithm] == "evolution":
        Parts.pick(values)
        if values["rank"] and is_own(values["network"]):
            raise InputError(
                "--rank must know a network's layers. Use a built-in one, or leave it out."
            )
    elif values["virtual_batch_norm"] or values["precision"] != "float32":
        raise InputError(
            f"{algorithm} takes neither --virtual-batch-norm nor --precision. Leave them out, and "
            "start from no run that has them."
        )
    return values | flatten(EnvSettings.pick(values).canonical())
