"""Plain policies from one that takes a goal's code: a fixed code folds into the first biases."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.envs.base import Environment
from jaxsaerl.envs.tasks.goal_space import GoalSpace
from jaxsaerl.policies import folded
from jaxsaerl.policies.gaussian import GaussianPolicy, Params
from jaxsaerl.policies.policy import Policy
from jaxsaerl.policies.saved import SavedPolicy
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.fields import flatten

_NO_SPREAD = -1e3


class Specialists(NamedTuple):
    """All the policies of a `goal-search` run."""

    layers: list[folded.Layer]
    goals: GoalSpace
    spaces: dict[str, Any]
    """Of a specialist's environment."""

    @classmethod
    def unpack(cls, saved: SavedPolicy) -> "Specialists":
        env = Environment.of_spaces(saved.description["conditioned"])
        policy = Policy(PolicySettings.pick(saved.description), env)
        vector, context = policy.load(saved)
        layers = policy.layers(vector, context)
        goals = GoalSpace(*(saved.arrays[f"goals/{name}"] for name in GoalSpace._fields))
        return cls(
            layers, goals, env.spaces() | {"observations": [len(layers[0].kernel) - goals.size]}
        )

    @property
    def observation_size(self) -> int:
        return self.spaces["observations"][0]

    @property
    def network(self) -> GaussianPolicy:
        *hidden, outputs = (len(layer.bias) for layer in self.layers)
        return GaussianPolicy(outputs, tuple(hidden), squashed=True)

    def at(self, code: jax.Array) -> Params:
        """The weights for `network` of the policy with this code. It does not explore."""
        (kernel, bias, _), *rest = self.layers
        own, of_code = jnp.split(kernel, [self.observation_size])
        first = folded.Layer(own, bias + jnp.dot(code, of_code, precision="highest"))
        names = [*(f"hidden_{index}" for index in range(len(rest))), "mean"]
        params: Params = {
            name: {"kernel": layer.kernel, "bias": layer.bias}
            for name, layer in zip(names, [first, *rest], strict=True)
        }
        return params | {"log_std": jnp.full(self.network.action_size, _NO_SPREAD)}


def pack(policy: SavedPolicy, goals: GoalSpace) -> SavedPolicy:
    """A run's policy.npz. It has no "spaces", because it must adapt before it can act."""
    description = dict(policy.description)
    description["conditioned"] = description.pop("spaces")
    arrays = {f"goals/{name}": value for name, value in goals._asdict().items()}
    return SavedPolicy(description, {**policy.arrays, **arrays})


def as_plain_policy(network: GaussianPolicy, params: Params, spaces: dict[str, Any]) -> SavedPolicy:
    """One model's mean action, as `load_policy` reads it."""
    settings = PolicySettings(
        network="mlp", hidden=network.hidden, activation="relu", normalise_observations=False
    )
    names = [*(f"hidden_{index}" for index in range(len(network.hidden))), "mean"]
    arrays = {
        f"params/layer{index}/{part}": np.asarray(array)
        for index, name in enumerate(names)
        for part, array in params[name].items()
    }
    raw = spaces["raw"] | ({} if network.squashed else {"clipped": True})
    return SavedPolicy(flatten(settings) | {"spaces": spaces | {"raw": raw}}, arrays)
