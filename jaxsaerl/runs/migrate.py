"""Runs of earlier formats, as today's code reads them. Their files are never changed by reading.

Each format has a function here that brings it to the next, and a fixture in tests/saved_runs.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsaerl.runs.files import FORMAT_VERSION
from jaxsaerl.settings.fields import with_current_names
from jaxsaerl.settings.own import is_own


def config(saved: dict[str, Any]) -> dict[str, Any]:
    """A config.json whose settings mean what they meant when it was written."""
    settings = saved["settings"]
    if saved["format_version"] < 2 and saved["kind"] != "meta":
        settings = {"channels_first": False} | with_current_names(settings)
        if not is_own(network := settings.get("network")):  # Each had its one activation.
            activation = "tanh" if network == "mlp" else "relu"
            settings = {"activation": activation, "layer_norm": False} | settings
        if saved["kind"] == "evolution":  # Neither existed, and on Atari both are now on.
            settings = {"validation_episodes": 0, "stall_frames": 0} | settings
    return saved | {"format_version": FORMAT_VERSION, "settings": settings}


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
    return arrays
