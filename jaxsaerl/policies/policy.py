"""A family of policies for one environment, each a flat vector."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxsaerl.envs.base import Discrete, Environment
from jaxsaerl.errors import InputError
from jaxsaerl.policies import folded
from jaxsaerl.policies.network import Network, resolve
from jaxsaerl.policies.normaliser import Moments
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.fields import flatten
from jaxsaerl.trainer import SavedPolicy

REFERENCE_STATES = 128


class Context(NamedTuple):
    """What all members share. A part that the network does not use is None."""

    moments: Moments | None
    reference: jax.Array | None
    """[128, ...] observations from random play."""


class Policy:
    """Turns a vector [size] and a context into actions: the argmax, or a scaled tanh.

    It is a `rollout.Actor`.
    """

    def __init__(self, settings: PolicySettings, env: Environment) -> None:
        self.settings = settings = resolve(settings, env)
        self.env = env
        self.network = Network(
            kind=str(settings.network),
            hidden=settings.hidden or (),
            outputs=env.actions.size,
            virtual_batch_norm=bool(settings.virtual_batch_norm),
            screen=env.screen,
        )
        # On a CPU, screens are fastest one member a core, with that member's weights in cache.
        self.alone = env.screen and jax.default_backend() == "cpu"
        shapes = jax.eval_shape(self._flax_params, jax.random.key(0))
        self._shapes = {name: shapes[name].shape for name in sorted(shapes)}
        self.size = sum(math.prod(shape) for shape in self._shapes.values())

    def _flax_params(self, key: jax.Array) -> dict[str, jax.Array]:
        observations = jnp.zeros((1, *self.env.observation_shape), self.env.observation_dtype)
        return traverse_util.flatten_dict(self.network.init(key, observations)["params"], sep="/")

    def initial(self, key: jax.Array, bound: float) -> jax.Array:
        """A vector that is uniform within `bound` of 0, or as Flax starts it if that is 0."""
        if bound:
            return jax.random.uniform(key, (self.size,), minval=-bound, maxval=bound)
        params = self._flax_params(key)
        return jnp.concatenate([params[name].ravel() for name in self._shapes])

    def blank_context(self) -> Context:
        shape, dtype = self.env.observation_shape, self.env.observation_dtype
        return Context(
            Moments.empty(shape) if self.settings.normalise_observations else None,
            jnp.zeros((REFERENCE_STATES, *shape), dtype)
            if self.settings.virtual_batch_norm
            else None,
        )

    def view(self, observations: Any) -> Any:
        """What the normaliser and the network are given. NumPy or JAX."""
        if not self.settings.compress_observations:
            return observations
        return (np if isinstance(observations, np.ndarray) else jnp).arcsinh(observations)

    def _split(self, vector: Any) -> dict[str, Any]:
        ends = np.cumsum([math.prod(shape) for shape in self._shapes.values()])
        # The slope of a split is one concatenation, where that of slices is a sum of paddings.
        parts = (np if isinstance(vector, np.ndarray) else jnp).split(vector, ends[:-1])
        return {
            n: part.reshape(s) for (n, s), part in zip(self._shapes.items(), parts, strict=True)
        }

    def variables(self, vector: jax.Array, context: Context) -> dict[str, Any]:
        """The Flax variables of `network`, with its statistics over the reference batch."""
        variables = {"params": traverse_util.unflatten_dict(self._split(vector), sep="/")}
        moments, reference = context
        if reference is None:
            return variables
        reference = self.view(reference)
        if moments is not None:
            reference = (reference - moments.mean[None]) / moments.scale[None]
        _, stats = self.network.apply(variables, reference, True, mutable=["batch_stats"])
        return {**variables, **stats}

    def prepare(self, member: jax.Array, context: Context) -> list[folded.Layer]:
        layers = folded.fold(self.network, self.variables(member, context), context.moments)
        if self.alone:
            return folded.arrange_alone(self.network, layers, self.env.observation_shape[1])
        return layers

    def outputs(self, vector: jax.Array, context: Context, observations: jax.Array) -> jax.Array:
        """The network's outputs [n, actions], in a form that can be differentiated."""
        layers = folded.fold(self.network, self.variables(vector, context), context.moments)
        return folded.forward(self.network, layers, self.view(observations), alone=False)

    def each(self, function: Callable[[jax.Array], jax.Array], vectors: jax.Array) -> jax.Array:
        """Map over policies. Convolutions go one at a time, because their activations are large."""
        if self.network.convolutions:
            return jax.lax.map(function, vectors)
        return jax.vmap(function)(vectors)

    def act(self, weights: Any, observations: jax.Array, step: jax.Array) -> jax.Array:
        outputs = folded.forward(self.network, weights, self.view(observations), self.alone)
        # argmax and tanh would both turn a broken output into an action that looks sound.
        sound, space = jnp.isfinite(outputs).all(axis=1), self.env.actions
        if isinstance(space, Discrete):
            return jnp.where(sound, outputs.argmax(axis=1), -1)
        low, high = np.array([[space.low], [space.high]], np.float32)
        actions = (high + low) / 2 + (high - low) / 2 * jnp.tanh(outputs)
        return jnp.where(sound[:, None], actions, jnp.nan)

    def save(self, vector: jax.Array, context: Context) -> SavedPolicy:
        arrays = {f"params/{k}": v for k, v in self._split(np.asarray(vector)).items()}
        if context.moments is not None:
            arrays |= {f"observations/{k}": v for k, v in context.moments._asdict().items()}
        if context.reference is not None:
            arrays["reference"] = context.reference
        return SavedPolicy(flatten(self.settings), jax.device_get(arrays))

    def load(self, saved: SavedPolicy) -> tuple[jax.Array, Context]:
        """The inverse of `save`."""
        blank = self.blank_context()
        for name, array in self.save(jnp.zeros(self.size), blank).arrays.items():
            if name not in saved.arrays or saved.arrays[name].shape != array.shape:
                raise InputError(
                    f"the saved policy does not fit this run's environment: its {name!r} should "
                    f"have the shape {array.shape}. `jaxsaerl resume` writes it again."
                )
        arrays = jax.device_put(dict(saved.arrays))
        vector = jnp.concatenate([arrays[f"params/{name}"].ravel() for name in self._shapes])
        moments = blank.moments and Moments(*(arrays[f"observations/{k}"] for k in Moments._fields))
        return vector, Context(moments, arrays.get("reference"))
