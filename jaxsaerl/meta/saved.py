"""Meta-trained models as plain arrays: the content of a run's policy.npz."""

from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxsaerl.policies.gaussian import GaussianPolicy, Params
from jaxsaerl.policies.saved import SavedPolicy


class Models(NamedTuple):
    """A run's M models. The first is the base."""

    network: GaussianPolicy
    observation_size: int
    params: Params  # [M, ...]
    iterations: np.ndarray  # [M]


def pack(
    network: GaussianPolicy, observation_size: int, params: Params, iterations: Any, regions: Any
) -> SavedPolicy:
    """Arrays `params/LAYER/kernel` and so on, `iterations` and `regions`, each starting [M]."""
    description = {
        "network": "gaussian-mlp",
        "hidden": list(network.hidden),
        "observation_size": observation_size,
        "action_size": network.action_size,
    }
    arrays = flatten_dict({"params": params, "iterations": iterations, "regions": regions}, sep="/")
    return SavedPolicy(description, {name: np.asarray(x) for name, x in arrays.items()})


def unpack(policy: SavedPolicy) -> Models:
    """The inverse of `pack`."""
    about, arrays = policy.description, unflatten_dict(dict(policy.arrays), sep="/")
    network = GaussianPolicy(about["action_size"], tuple(about["hidden"]))
    return Models(network, about["observation_size"], arrays["params"], arrays["iterations"])
