"""Runs of earlier formats, as today's code reads them. Their files are never changed by reading.

Each format has a function here that brings it to the next, and a fixture in tests/saved_runs.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from jaxsaerl.base.files import FORMAT_VERSION
from jaxsaerl.settings.own import is_own

_RENAMED_IN_2 = {"games": "num_envs", "lookahead": "n_step", "scout_rate": "actor_rate"}


def config(saved: dict[str, Any]) -> dict[str, Any]:
    """A config.json whose settings mean what they meant when it was written."""
    settings = saved["settings"]
    if saved["kind"] == "meta":
        ant = str(settings.get("tasks")) in ("ant-velocity", "ant-direction")
        coarse = ant and settings.get("pipeline") in ("generalized", "mjx")
        settings = {"substeps": 2 if coarse else None} | settings
        if settings.get("inner_steps") == 0:  # It was taken, and did nothing.
            settings["first_order"] = False
        if "iterations" in settings:  # MAML saw observations as they were.
            settings.setdefault("normalise_observations", False)
    elif saved["format_version"] < 2:
        renamed = {_RENAMED_IN_2.get(name, name): value for name, value in settings.items()}
        settings = _implied_by_format_1(settings) | renamed
    if saved["algorithm"] == "saerl" and "search" in settings:  # Format 3 gave it its own name.
        saved = saved | {"algorithm": "pe-saerl"}
    if saved["kind"] != "meta" and saved["format_version"] < 3:
        settings = _with_env_format(settings)
    return saved | {"format_version": FORMAT_VERSION, "settings": settings}


def _with_env_format(settings: dict[str, Any]) -> dict[str, Any]:
    """Its policy needs its environment read as it was. Format 1 left out gymnax's wrappers."""
    implied = {"env_format": 1 if settings.get("wrappers") is False else 2}
    return implied | {name: value for name, value in settings.items() if name != "wrappers"}


def _implied_by_format_1(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that it lacked, with the values that do what it did."""
    env, network = str(settings.get("env")), settings.get("network")
    implied: dict[str, Any] = {"channels_first": False, "layer_norm": False}
    implied |= {"wrappers": False if is_own(env) else None}
    implied |= {"action_masks": False if is_own(env) or env.startswith("gymnasium:") else None}
    implied["activation"] = None if is_own(network) else "tanh" if network == "mlp" else "relu"
    implied |= {"validation_episodes": 0, "stop_at": None, "history": None}
    if "search" not in settings:
        return implied
    implied |= {"stall_frames": 0, "target_rate": 0.02, "critic_norm": "layer"}
    with suppress(KeyError, TypeError):  # A report also opens runs whose settings are damaged.
        envs = (settings["population"] + 2) * settings["episodes"]
        implied["envs_a_batch"] = max(32, envs) if settings["surrogate"] == "critic" else 32
    if not is_own(network):  # Otherwise they are resolved, to the same values.
        kind = "atari" if env.startswith("atari:") else "vector" if network == "mlp" else "image"
        hidden = {"atari": [256], "image": [64], "vector": [64, 64]}[kind]
        implied |= {"critic_hidden": hidden, "batch_size": 64 if kind == "vector" else 32}
    return implied


def checkpoint(
    version: int, arrays: Mapping[str, np.ndarray], blank: Mapping[str, Any]
) -> dict[str, Any]:
    """A checkpoint's arrays. `blank` are those of the same run before its first step."""
    arrays = dict(arrays)
    if version < 2:
        for key in {"saerl/surrogate/store/end", "saerl/surrogate/store/filled"} & arrays.keys():
            if key in blank:  # A replay buffer now has lanes.
                arrays[key] = arrays[key][None]
        if "games/steps" not in arrays:  # PPO and A3C did not save a pool's episodes.
            arrays |= {key: value for key, value in blank.items() if key.startswith("games/")}
    if version < 3:
        arrays = policy(version, arrays)
        _keep_pictures_as_given(arrays, blank)
        _add_reward_statistics(arrays, blank)
        if "trend/level" in blank:  # The elite stays the policy until the next validation.
            arrays["trend/level"], arrays["trend/estimate"] = np.array([np.nan, -np.inf], "f")
        # evosax saw the returns as they were.
        arrays |= {key: np.ones((), "f") for key in blank if key.endswith("search/unit")}
    return arrays


def policy(version: int, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A saved policy's arrays, or any that hold normalisers."""
    arrays = dict(arrays)
    for key in arrays if version < 3 else ():
        if key.endswith(("observations/variance", "moments/variance")) and arrays[key].ndim:
            arrays[key] = np.where(arrays[key] > 1e-10, arrays[key], np.float32(1))  # As it read.
    return arrays


def _keep_pictures_as_given(arrays: dict[str, Any], blank: Mapping[str, Any]) -> None:
    for key in arrays.keys() & blank.keys():
        if (kept := arrays[key]).dtype == np.float16:
            in_bytes = blank[key].dtype == np.uint8
            arrays[key] = (np.rint(255 * kept) if in_bytes else kept).astype(blank[key].dtype)


def _add_reward_statistics(arrays: dict[str, Any], blank: Mapping[str, Any]) -> None:
    """They give the scale that the run had, and no offset."""
    for place in [key.removesuffix("rewards/first_end") for key in blank if "first_end" in key]:
        arrays |= {k: np.array(x) for k, x in blank.items() if k.startswith(f"{place}rewards/")}
        arrays[f"{place}rewards/first_end"] = np.float32(-1)
        if (power := arrays.get(f"{place}reward_power")) is not None:
            exponent = np.sqrt(power).view(np.int32) >> 23
            arrays[f"{place}rewards/by_exponent/count"][exponent] = arrays[f"{place}steps"]
            arrays[f"{place}rewards/by_exponent/variance"][exponent] = power
