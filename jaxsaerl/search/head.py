"""Policies that share all but their last layer, as short codes.

This is PE-SAERL's x = anchor + A y with a matrix A that is fitted to stored states, not drawn: a
code of size 1 changes the outputs by about 1, whatever the network has learnt.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import Box
from jaxsaerl.policies.policy import Policy
from jaxsaerl.settings.own import is_own

_RIDGE = 1e-2
# Of a code's last row, which shifts the outputs whatever is seen.
_BIAS_WEIGHT = 0.2


class HeadSpace(NamedTuple):
    anchor: jax.Array
    """The policy whose code is 0."""
    matrix: jax.Array
    """[features + 1, directions + 1]. The last row is for the biases."""


def _unit_columns(x: jax.Array) -> jax.Array:
    x = x - x.mean(axis=0, keepdims=True)
    spread = x.std(axis=0, keepdims=True)
    return x / jnp.where(spread > 1e-6 * spread.max(), spread, jnp.inf)


@dataclass(frozen=True, eq=False)
class HeadEmbedding:
    """A code [directions + 1, outputs] is a linear policy, added to the anchor's outputs.

    It reads the observation itself if that has at most `size` numbers, and otherwise the first
    `size` principal components of the last hidden layer.
    """

    policy: Policy
    size: int
    probes: int

    @property
    def _layer(self) -> str:
        if not is_own(self.policy.settings.network):
            network = self.policy.network
            return f"layer{len(network.convolutions) + len(network.hidden)}"
        shapes, wanted = self.policy.shapes, (self.policy.env.actions.size,)
        for layer in reversed([name.removesuffix("/kernel") for name in shapes]):
            if shapes.get(f"{layer}/kernel", ())[1:] == shapes.get(f"{layer}/bias") == wanted:
                return layer
        raise InputError(
            "saerl evolves a network's last layer, so yours must end in a dense layer with a bias. "
            "Add one, or use sac or dqn."
        )

    @property
    def _features(self) -> int:
        return self.policy.shapes[f"{self._layer}/kernel"][0]

    @property
    def _reads_inputs(self) -> bool:
        shape = self.policy.env.observation_shape
        return len(shape) == 1 and shape[0] <= self.size

    @property
    def code_shape(self) -> tuple[int, int]:
        components = min(self.size, self._features, self.probes)
        directions = self.policy.env.observation_shape[0] if self._reads_inputs else components
        return directions + 1, self.policy.env.actions.size

    def blank(self) -> HeadSpace:
        matrix = jnp.zeros((self._features + 1, self.code_shape[0]))
        return HeadSpace(jnp.zeros(self.policy.size), matrix)

    def without_head(self, vector: jax.Array) -> jax.Array:
        """`vector` with a last layer of zeros."""
        named = self.policy.split(vector)
        for name in (f"{self._layer}/kernel", f"{self._layer}/bias"):
            named[name] = jnp.zeros_like(named[name])
        return self.policy.join(named)

    def _apply(self, named: dict[str, jax.Array], inputs: jax.Array) -> jax.Array:
        params = traverse_util.unflatten_dict(named, sep="/")
        return self.policy.network.apply({"params": params}, self.policy.inputs(inputs))

    def features(self, vector: jax.Array, inputs: jax.Array) -> jax.Array:
        """What the last layer reads [n, features], for standardised observations."""
        named, name = self.policy.split(vector), f"{self._layer}/kernel"

        def first_output(weights: jax.Array) -> jax.Array:
            return self._apply(named | {name: named[name].at[:, 0].set(weights)}, inputs)[:, 0]

        return jax.jacfwd(first_output)(named[name][:, 0])

    def fit(self, anchor: jax.Array, inputs: jax.Array) -> HeadSpace:
        """The space around `anchor`, from standardised observations [probes, ...]."""
        features = self.features(anchor, inputs)
        mean = features.mean(axis=0, keepdims=True)
        centred, directions = features - mean, self.code_shape[0] - 1
        left, singular, right = jnp.linalg.svd(centred, full_matrices=False)
        targets = _unit_columns(inputs if self._reads_inputs else left[:, :directions])
        # Ridge regression gives the weights with which the features imitate each target.
        ridge = _RIDGE * jnp.mean(singular**2) + 1e-12
        weights = right.T @ ((singular / (singular**2 + ridge))[:, None] * (left.T @ targets))
        weights /= jnp.sqrt(jnp.sum((centred @ weights).var(axis=0)) + 1e-12)
        shift = jnp.zeros((self._features + 1, 1)).at[-1].set(_BIAS_WEIGHT)
        matrix = jnp.hstack([jnp.vstack([weights, -mean @ weights]), shift])
        return HeadSpace(anchor, matrix * self._unit(anchor, features))

    def _unit(self, anchor: jax.Array, features: jax.Array) -> jax.Array | float:
        """An argmax ignores the scale of its outputs, so there a change is measured against the
        anchor's own differences between actions."""
        if isinstance(self.policy.env.actions, Box):
            return 1.0
        named = self.policy.split(anchor)
        outputs = features @ named[f"{self._layer}/kernel"] + named[f"{self._layer}/bias"][None]
        spread = jnp.sqrt(outputs.var(axis=1).mean())
        return jnp.where(spread > 0, spread, 1)

    def _named(self, space: HeadSpace, code: jax.Array) -> dict[str, jax.Array]:
        named, change = self.policy.split(space.anchor), space.matrix @ code
        named[f"{self._layer}/kernel"] += change[:-1]
        named[f"{self._layer}/bias"] += change[-1]
        return named

    def decode(self, space: HeadSpace, code: jax.Array) -> jax.Array:
        return self.policy.join(self._named(space, code))

    def outputs(self, space: HeadSpace, code: jax.Array, inputs: jax.Array) -> jax.Array:
        """Those of the decoded policy. Under `vmap`, all codes share the hidden layers' work."""
        return self._apply(self._named(space, code), inputs)
