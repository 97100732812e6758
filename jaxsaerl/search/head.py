"""Policies that share all but their last layer, as short codes.

This is PE-SAERL's x = anchor + A y with a matrix A that is fitted to stored states, not drawn: a
code of size 1 changes the outputs by about 1, whatever the network has learnt. A small genetic
algorithm searches these codes. Its best parent plays again beside the children, from the same
start, so no lucky return is kept.
"""

import math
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
# Against a parent's own size. The largest steps are new random policies in all but name.
LEAST_STEP, MOST_STEP = 0.1, 3.0
_MEMBERS_A_PARENT = 3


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

    def features(self, vector: jax.Array, inputs: jax.Array) -> jax.Array:
        """What the last layer reads [n, features], for standardised observations."""
        named, name = self.policy.split(vector), f"{self._layer}/kernel"

        def first_output(weights: jax.Array) -> jax.Array:
            changed = named | {name: named[name].at[:, 0].set(weights)}
            params = traverse_util.unflatten_dict(changed, sep="/")
            return self.policy.network.apply({"params": params}, self.policy.inputs(inputs))[:, 0]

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

    def decode(self, space: HeadSpace, code: jax.Array) -> jax.Array:
        named, change = self.policy.split(space.anchor), space.matrix @ code
        named[f"{self._layer}/kernel"] += change[:-1]
        named[f"{self._layer}/bias"] += change[-1]
        return self.policy.join(named)


def parent_count(population: int) -> int:
    return max(population // _MEMBERS_A_PARENT, 1)


def step_sizes(key: jax.Array, children: int, first: jax.Array) -> jax.Array:
    """Spread evenly in the logarithm. The `first` generation has nothing to keep, so it takes the
    largest."""
    places = (jnp.arange(children) + jax.random.uniform(key, (children,))) / children
    return LEAST_STEP * jnp.exp(math.log(MOST_STEP / LEAST_STEP) * jnp.where(first, 1, places))


def mutate(key: jax.Array, parents: jax.Array, steps: jax.Array) -> jax.Array:
    """A child [rows, columns] for each of `steps`, of a parent that is drawn at random."""
    choice_key, noise_key = jax.random.split(key)
    chosen = jax.random.choice(choice_key, parents, steps.shape)
    size = jnp.maximum(jnp.sqrt(jnp.mean(chosen**2, axis=(1, 2))), 1)
    noise = jax.random.normal(noise_key, chosen.shape)
    # Large steps would otherwise triple a code's size in each generation.
    shrink = jnp.minimum(2 * MOST_STEP / (size * jnp.sqrt(1 + steps**2)), 1)
    return shrink[:, None, None] * (chosen + (steps * size)[:, None, None] * noise)


def survivors(codes: jax.Array, fitness: jax.Array) -> jax.Array:
    """The next parents, best first. A tie goes to the later member, to cross plateaus."""
    order = jnp.argsort(jnp.where(jnp.isfinite(fitness), fitness, -jnp.inf))[::-1]
    return codes[order[: parent_count(len(codes))]]
