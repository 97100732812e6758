"""A family of policies for one environment, each a flat vector."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxsaerl.base.arrays import split, where
from jaxsaerl.base.errors import InputError
from jaxsaerl.base.files import SavedPolicy
from jaxsaerl.envs.base import Discrete, Environment, masked
from jaxsaerl.policies import cpu, folded
from jaxsaerl.policies.network import ACTIVATIONS, Network, resolve
from jaxsaerl.policies.normaliser import Moments
from jaxsaerl.runtime import hardware
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.fields import flatten
from jaxsaerl.settings.own import is_own


class Turn(NamedTuple):
    """What fixes the luck of an actor that draws its actions. It is the same for every member."""

    step: Any
    episodes: Any
    """[n]: a seed of each observation's episode."""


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

    memory = 0

    def __init__(self, settings: PolicySettings, env: Environment) -> None:
        self.settings, self.env = resolve(settings, env), env
        self.network = self._make_network()
        self.convolutional = (
            self.settings.network not in ("mlp", "gru") and len(env.observation_shape) == 3
        )
        # On a CPU, screens are fastest one member a core, with that member's weights in cache.
        self.alone = env.screen and hardware.on_cpu() and self.settings.precision == "float32"
        shapes = jax.eval_shape(self._flax_params, jax.random.key(0))
        self.shapes = {name: shapes[name].shape for name in sorted(shapes)}
        self.size = sum(math.prod(shape) for shape in self.shapes.values())

    def _make_network(self) -> Any:
        return Network(
            kind=str(self.settings.network),
            hidden=self.settings.hidden or (),
            outputs=self.env.actions.size,
            virtual_batch_norm=bool(self.settings.virtual_batch_norm),
            screen=self.env.screen,
            activation=ACTIVATIONS[str(self.settings.activation)],
            layer_norm=bool(self.settings.layer_norm),
        )

    def _flax_params(self, key: jax.Array) -> dict[str, jax.Array]:
        observations = jnp.zeros((1, *self.env.observation_shape), self.env.observation_dtype)
        return traverse_util.flatten_dict(self.network.init(key, observations)["params"], sep="/")

    @property
    def kind(self) -> str:
        """What it sees, which defaults may depend on: "atari", "image" or "vector"."""
        return "atari" if self.env.screen else "image" if self.convolutional else "vector"

    @property
    def activation_bytes(self) -> int:
        """Roughly, for one observation."""
        hidden = sum(self.settings.hidden or ())
        return 4 * (8 * math.prod(self.env.observation_shape) + 2 * hidden)

    @property
    def episode_bytes(self) -> int:
        """Roughly the memory of one episode in play."""
        return self.env.env_bytes + self.activation_bytes

    def initial(self, key: jax.Array, bound: float, unit_gains: bool = False) -> jax.Array:
        """A vector that is uniform within `bound` of 0, or as Flax starts it if that is 0.

        With `unit_gains`, batch normalisation starts with gains of 1 and shifts of 0 either way.
        """
        if not bound:
            return self.join(self._flax_params(key))
        vector = jax.random.uniform(key, (self.size,), minval=-bound, maxval=bound)
        if not (unit_gains and self.settings.virtual_batch_norm):
            return vector
        norms = {name: x for name, x in self._flax_params(key).items() if name.startswith("norm")}
        return self.join(self.split(vector) | norms)

    def blank_context(self) -> Context:
        shape, dtype = self.env.observation_shape, self.env.observation_dtype
        channels = shape[-1:] if self.convolutional and not is_own(self.settings.network) else shape
        return Context(
            Moments.empty(channels) if self.settings.normalise_observations else None,
            jnp.zeros((REFERENCE_STATES, *shape), dtype)
            if self.settings.virtual_batch_norm
            else None,
        )

    def view(self, observations: Any) -> Any:
        """What the normaliser and the network are given. NumPy or JAX."""
        if not self.settings.compress_observations:
            return observations
        return (np if isinstance(observations, np.ndarray) else jnp).arcsinh(observations)

    def inputs(self, observations: jax.Array) -> jax.Array:
        """Standardised observations as `network` takes them."""
        return observations

    def split(self, vector: Any) -> dict[str, Any]:
        return split(vector, self.shapes)

    def join(self, named: Mapping[str, Any]) -> Any:
        """The inverse of `split`. NumPy or JAX."""
        parts = [named[name].ravel() for name in self.shapes]
        return (np if isinstance(parts[0], np.ndarray) else jnp).concatenate(parts)

    def variables(self, vector: jax.Array, context: Context) -> dict[str, Any]:
        """The Flax variables of `network`, with its statistics over the reference batch."""
        variables = {"params": traverse_util.unflatten_dict(self.split(vector), sep="/")}
        moments, reference = context
        if reference is None:
            return variables
        reference = self.view(reference)
        if moments is not None:
            reference = moments.standardise(reference)
        _, stats = self.network.apply(variables, reference, True, mutable=["batch_stats"])
        return {**variables, **stats}

    def layers(self, vector: jax.Array, context: Context) -> list[folded.Layer]:
        return folded.fold(self.network, self.variables(vector, context), context.moments)

    def share(self, context: Context) -> None:
        """Members have no weights in common."""

    def prepare(self, member: jax.Array, context: Context) -> Any:
        layers = self.layers(member, context)
        if self.alone:
            return cpu.arrange(self.network, layers, self.env.observation_shape[1])
        return [layer._replace(kernel=self.rounded(layer.kernel)) for layer in layers]

    def rounded(self, kernel: jax.Array) -> jax.Array:
        return kernel.astype(self.settings.precision)

    def outputs(self, vector: jax.Array, context: Context, observations: jax.Array) -> jax.Array:
        """The network's outputs [n, actions], in a form that can be differentiated."""
        convolve = cpu.convolve_for_gradients if self.alone else folded.by_patches
        layers = self.layers(vector, context)
        return folded.forward(self.network, layers, self.view(observations), convolve)

    def preferences(
        self, vector: jax.Array, context: Context, observations: jax.Array
    ) -> jax.Array:
        """`outputs`, with forbidden actions at the bottom."""
        return masked(self.outputs(vector, context, observations), self.env.allowed(observations))

    def each(self, function: Callable[[jax.Array], jax.Array], vectors: jax.Array) -> jax.Array:
        """Map over policies. Convolutions go one at a time, because their activations are large."""
        if self.convolutional:
            return jax.lax.map(function, vectors)
        return jax.vmap(function)(vectors)

    def forward(self, weights: Any, observations: jax.Array) -> jax.Array:
        """`outputs`, from what `prepare` gave."""
        return (cpu if self.alone else folded).forward(
            self.network, weights, self.view(observations)
        )

    def act(self, weights: Any, observations: jax.Array, turn: Turn) -> jax.Array:
        return self.choose(self.forward(weights, observations), observations, turn)

    def recur(
        self, weights: Any, observations: jax.Array, turn: Turn, memory: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """`act`, with each episode's `memory` [n, width] before and after."""
        return self.act(weights, observations, turn), memory

    def choose(self, outputs: jax.Array, observations: jax.Array, turn: Turn) -> jax.Array:
        # argmax and tanh would both turn a broken output into an action that looks valid.
        finite, space = jnp.isfinite(outputs).all(axis=1), self.env.actions
        if not isinstance(space, Discrete):
            # A meta-trained model's actions are clipped, which `from_unit` does.
            squashed = outputs if self.env.raw.get("clipped") else jnp.tanh(outputs)
            return jnp.where(finite[:, None], space.from_unit(squashed), jnp.nan)
        if self.settings.sample_actions:
            keys = jax.vmap(lambda x: jax.random.fold_in(jax.random.key(x), turn.step))(
                turn.episodes
            )
            outputs += jax.vmap(lambda key: jax.random.gumbel(key, (space.size,)))(keys)
        return where(finite, space.argmax(masked(outputs, self.env.allowed(observations))), -1)

    def save(self, vector: jax.Array, context: Context) -> SavedPolicy:
        arrays = {f"params/{k}": v for k, v in self.split(np.asarray(vector)).items()}
        if context.moments is not None:
            arrays |= {f"observations/{k}": v for k, v in context.moments._asdict().items()}
        if context.reference is not None:
            arrays["reference"] = context.reference
        description = flatten(self.settings) | {"spaces": self.env.spaces()}
        return SavedPolicy(description, jax.device_get(arrays))

    def load(self, saved: SavedPolicy) -> tuple[jax.Array, Context]:
        """The inverse of `save`."""
        blank = self.blank_context()
        for name, array in self.save(jnp.zeros(self.size), blank).arrays.items():
            if name not in saved.arrays or saved.arrays[name].shape != array.shape:
                raise InputError(
                    f"the saved policy does not fit this network and environment: its {name!r} "
                    f"should have the shape {array.shape}. Use those that it was trained with."
                )
        arrays = jax.device_put(dict(saved.arrays))
        vector = self.join({name: arrays[f"params/{name}"] for name in self.shapes})
        moments = blank.moments and Moments(*(arrays[f"observations/{k}"] for k in Moments._fields))
        return vector, Context(moments, arrays.get("reference"))
