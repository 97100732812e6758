"""Runs of earlier formats, as today's code reads them. Their files are never changed by reading.

Each format has a function here that brings it to the next, and a fixture in tests/saved_runs.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from jaxsaerl.base.files import FORMAT_VERSION
from jaxsaerl.settings.own import is_own

_RENAMED_IN_2 = {"games": "num_envs", "lookahead": "n_step", "scout_rate": "actor_rate"}
# Format 2 stored a critic's experience and its weights side by side.
_CRITIC_KEYS_IN_3 = (
    (r"^(saerl/surrogate/)(?=store/|steps|reward_power|context/)", r"\1experience/"),
    (r"^(saerl/surrogate/)(?=params/|targets/|optimiser/|statistics/)", r"\1critic/"),
)
_KEYS_IN_3 = (
    # Evolution.
    (r"^saerl/surrogate/", "search/surrogate/model/"),
    (r"^saerl/(?=record/)", "search/surrogate/"),
    (r"^saerl/scout/", "search/actor/"),
    (r"^saerl/", "search/"),
    (r"^champion/tied", "elite/contested"),
    (r"^champion/rival/", "elite/challenger/"),
    (r"^champion/", "elite/"),
    (r"^elite/holder/", "elite/policy/"),
    # PPO and A3C.
    (r"^learner/(?=(params|copies)/(body|judge|log_std)$)", "weights/"),
    (r"^learner/optimiser/(?=count|mu/|nu/)", "weights/optimiser/0/"),
    (r"^learner/squares/", "weights/optimiser/0/nu/"),
    (r"^games/", "envs/"),
    # saerl.
    (r"^ledger/", "standing/"),
    (r"^record/", "population/record/"),
)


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
    if saved["format_version"] < 3 and settings.keys() & {"num_envs", "search"}:
        settings = settings | {"optimizer": None}
    if saved["format_version"] < 3 and "random_frames" in settings:
        settings = settings | {"reward_model": True, "recency": 1.0}
        settings["n_step"] = settings.get("n_step") or 0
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
    version: int, arrays: Mapping[str, np.ndarray], blank: Mapping[str, Any], position: Any
) -> dict[str, Any]:
    """A checkpoint's arrays. `blank` are those of the same run before its first step."""
    if version >= 3:
        return dict(arrays)
    critic = any(key.endswith("saerl/surrogate/reward_power") for key in arrays)
    renames, validated = _CRITIC_KEYS_IN_3 * critic + _KEYS_IN_3, "wait" in arrays
    moved: dict[str, Any] = {
        _key_in_3(key, renames, validated): x for key, x in policy(version, arrays).items()
    }
    moved |= {"seed": blank["seed"], "steps": np.int32(position.step)}
    moved |= {"frames": np.uint32(position.frames % 2**32)}
    if version < 2:
        for key in [key for key in moved if key.endswith(("store/end", "store/filled"))]:
            moved[key] = moved[key][None]  # A replay buffer now has lanes.
        # PPO and A3C did not save a pool's episodes.
        moved = {key: x for key, x in blank.items() if key.startswith("inner/envs/")} | moved
    if "inner/population/parents" in moved:
        _saerl_without_turns(moved, blank)
    _add_average(moved)
    _flatten_networks(moved, blank)
    _keep_pictures_as_given(moved, blank)
    _add_reward_statistics(moved, blank)
    for key in blank.keys() - moved.keys():
        place, _, name = key.rpartition("/")
        if key.endswith("trend/level"):
            moved[key] = np.float32(np.nan)
        elif key.endswith("trend/estimate"):  # The elite stays the policy until a validation.
            moved[key] = np.float32(-np.inf)
        elif key.endswith("search/unit"):  # evosax saw the returns as they were.
            moved[key] = np.float32(1)
        elif key.endswith("elite/mean") and f"{place}/returns" in moved:
            moved[key] = moved[f"{place}/returns"].mean()
        elif name == "updates" and f"{place}/optimiser/0/count" in moved:
            moved[key] = moved[f"{place}/optimiser/0/count"]
    return moved


def _saerl_without_turns(arrays: dict[str, Any], blank: Mapping[str, Any]) -> None:
    """Its elite becomes that of any run with validation, and its parents fill the population."""
    for key in [key for key in arrays if key.startswith("inner/elite/")]:
        arrays[key.replace("inner/", "validation/")] = arrays[key]
        arrays[key.replace("elite/", "peak/")] = arrays[key]
    level, evolved = arrays["inner/standing/level"], arrays["inner/evolved"]
    arrays |= {
        "inner/population/codes": np.resize(
            arrays["inner/population/parents"], blank["inner/population/codes"].shape
        ),
        "inner/standing/recent/count": np.float32(np.isfinite(level)),
        "inner/standing/recent/mean": np.nan_to_num(level),
        "inner/standing/record": arrays["inner/standing/peak"],
        # A population that led gets most frames again, once its members have played.
        "inner/standing/record_at": np.float32(arrays["frames"] / (10 if evolved else 1)),
        "inner/elite/evolved": evolved,
        "validation/left": blank["validation/left"] - np.float32(arrays["frames"]),
    }
    new = ("inner/owners/", "inner/population/", "inner/standing/", "inner/peak/", "inner/elite/")
    for key in blank.keys() - arrays.keys():
        if key.startswith((*new, "validation/wait")):
            arrays[key] = blank[key]
    _share_out_last_lane(arrays, "inner/learning/experience/store/")


def _share_out_last_lane(arrays: dict[str, Any], store: str) -> None:
    """The population had a lane of the replay buffer. Each other lane gets a part of its rows."""
    end, filled = arrays[f"{store}end"], arrays[f"{store}filled"]
    length = len(arrays[f"{store}rows/ages"]) // len(end)
    *own, last = (i * length + np.arange(end[i] - n, end[i]) % length for i, n in enumerate(filled))
    parts = np.array_split(last, len(own))
    acted = arrays[f"{store}rows/acted"] = arrays[f"{store}rows/acted"].copy()
    acted[[part[-1] for part in parts if len(part)]] = False  # Their next rows are elsewhere.
    lanes = [np.concatenate(pair) for pair in zip(parts, own, strict=True)]
    length += len(parts[0])
    for key in [key for key in arrays if key.startswith(f"{store}rows/")]:
        rows = np.zeros((len(lanes), length, *arrays[key].shape[1:]), arrays[key].dtype)
        for lane, places in zip(rows, lanes, strict=True):
            lane[: len(places)] = arrays[key][places]
        arrays[key] = rows.reshape(-1, *rows.shape[2:])
    arrays[f"{store}filled"] = np.array([len(places) for places in lanes], np.int32)
    arrays[f"{store}end"] = arrays[f"{store}filled"] % length


def _key_in_3(key: str, renames: Iterable[tuple[str, str]], validated: bool) -> str:
    """The algorithm's own state is under `inner`, beside any validation of its policy."""
    outside = validated and not key.startswith("inner/")
    key = key.removeprefix("inner/")
    for old, new in renames:
        key = re.sub(old, new, key)
    return f"validation/{key}" if outside else f"inner/{key}"


def policy(version: int, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A saved policy's arrays, or any that hold normalisers."""
    arrays = dict(arrays)
    for key in arrays if version < 3 else ():
        if key.endswith(("observations/variance", "moments/variance")) and arrays[key].ndim:
            arrays[key] = np.where(arrays[key] > 1e-10, arrays[key], np.float32(1))  # As it read.
    return arrays


def _add_average(arrays: dict[str, Any]) -> None:
    """dqn's state was its critic's. The running mean of its weights begins where they are."""
    if not any("/learner/targets/" in key for key in arrays):
        return
    for key in [*arrays]:
        if match := re.fullmatch(r"(.*/learner)/(params|targets|optimiser)/(.*)", key):
            place, part, name = match.groups()
            arrays[f"{place}/critic/{part}/{name}"] = arrays[key]
            if part == "params":
                arrays[f"{place}/average/{name}"] = arrays[key]


def _flatten_networks(arrays: dict[str, Any], blank: Mapping[str, Any]) -> None:
    """The learners' layers, and their optimisers' moments, are joined in their stored order."""
    for key in blank.keys() - arrays.keys():
        layers = [x.ravel() for name, x in arrays.items() if name.startswith(f"{key}/")]
        if sum(map(len, layers)) == np.size(blank[key]):
            arrays[key] = np.concatenate([np.zeros(0, "f"), *layers]).reshape(blank[key].shape)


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
