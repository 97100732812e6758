"""The policy networks: convolutions and dense layers, and the stochastic one of meta-RL."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import Discrete, Environment
from jaxsaerl.maml import Gaussian, Params
from jaxsaerl.settings.environment import NetworkName, PolicySettings
from jaxsaerl.settings.own import is_own

NORM_EPSILON = 1e-5
SCREEN_SCALE = 1 / 255


class Convolution(NamedTuple):
    features: int
    size: int
    stride: int


class _Architecture(NamedTuple):
    convolutions: tuple[Convolution, ...]
    hidden: tuple[int, ...]


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {"relu": nn.relu, "tanh": jnp.tanh}
_NATURE = (Convolution(32, 8, 4), Convolution(64, 4, 2), Convolution(64, 3, 1))
ARCHITECTURES = {
    "nature-cnn": _Architecture(_NATURE, (512,)),
    # A sixth of the Nature CNN's arithmetic, in plain products: it can be trained on a CPU.
    "patch-cnn": _Architecture((Convolution(32, 7, 7), Convolution(64, 3, 3)), (256,)),
    "small-cnn": _Architecture((Convolution(16, 3, 1),), (32,)),
    "mlp": _Architecture((), (32, 32)),
    "gru": _Architecture((), (16,)),
}


class Network(nn.Module):
    """Observations [n, ...] to outputs [n, outputs].

    This is the definition; `policies.folded` computes the same function faster. Virtual batch
    normalisation is batch normalisation whose statistics come from a fixed reference batch:
    pass that with `calibrate=True` and a mutable "batch_stats" collection to set them.
    """

    kind: str
    hidden: tuple[int, ...]
    outputs: int
    virtual_batch_norm: bool
    screen: bool
    activation: Callable[[jax.Array], jax.Array]
    layer_norm: bool

    @property
    def convolutions(self) -> tuple[Convolution, ...]:
        return ARCHITECTURES[self.kind].convolutions

    @nn.compact
    def __call__(self, observations: jax.Array, calibrate: bool = False) -> jax.Array:
        x = observations.astype(jnp.float32)
        if self.screen:
            x = x.transpose(0, 2, 3, 1) * SCREEN_SCALE
        bias = not self.virtual_batch_norm  # Normalisation would cancel it.
        layers: list[Convolution | int] = [*self.convolutions, *self.hidden, self.outputs]
        for index, layer in enumerate(layers):
            x, name = self.activation(x) if index else x, f"layer{index}"
            if isinstance(layer, Convolution):
                features, size, stride = layer
                x = nn.Conv(features, (size, size), stride, "VALID", use_bias=bias, name=name)(x)
            else:
                x = nn.Dense(layer, use_bias=bias, name=name)(x.reshape(len(x), -1))
            if self.virtual_batch_norm:
                x = nn.BatchNorm(
                    use_running_average=not calibrate,
                    momentum=0.0,
                    epsilon=NORM_EPSILON,
                    use_fast_variance=False,
                    name=f"norm{index}",
                )(x)
            if self.layer_norm and len(self.convolutions) <= index < len(layers) - 1:
                x = nn.LayerNorm(name=f"layer_norm{index}")(x)
        return x


def _fits(kind: str, env: Environment) -> bool:
    convolutions, shape = ARCHITECTURES[kind].convolutions, env.observation_shape
    if not convolutions:
        return not env.screen
    side = min(shape[1:] if env.screen else shape[:2]) if len(shape) == 3 else 0
    for _, size, stride in convolutions:
        side = (side - size) // stride + 1
    return side > 0


def resolve(settings: PolicySettings, env: Environment) -> PolicySettings:
    """`settings` with every open choice made from the environment's observations."""
    names: tuple[NetworkName, ...] = ("nature-cnn", "small-cnn", "mlp")
    default = next(name for name in names if _fits(name, env))
    kind, norm, hidden = settings.network or default, settings.virtual_batch_norm, settings.hidden
    own = is_own(kind)
    flat = default == "mlp" if own else kind in ("mlp", "gru")
    for conflict, message in (
        (
            not own and not _fits(kind, env),
            f"--network {kind} does not take observations of the shape {env.observation_shape}. "
            f"Use {default}.",
        ),
        (
            settings.normalise_observations and (env.screen or (own and not flat)),
            "--normalise-observations is neither for Atari nor for pictures that your own network "
            "reads. Leave it out.",
        ),
        (
            own and (norm or hidden or settings.activation or settings.layer_norm),
            "your own network has its own layers. Leave out --hidden, --activation, --layer-norm "
            "and --virtual-batch-norm.",
        ),
        (
            kind == "gru" and (norm or settings.layer_norm or hidden == ()),
            "--network gru needs a --hidden width for its memory, and takes neither --layer-norm "
            "nor --virtual-batch-norm.",
        ),
        (
            settings.precision != "float32" and (own or not env.screen),
            "--precision is for the built-in networks on Atari. Leave it out.",
        ),
        (
            settings.sample_actions and not isinstance(env.actions, Discrete),
            "--sample-actions needs discrete actions. Leave it out.",
        ),
    ):
        if conflict:
            raise InputError(message)
    normalises = flat or not (own or env.screen or env.binary)
    return replace(
        settings,
        network=kind,
        hidden=() if own else ARCHITECTURES[kind].hidden if hidden is None else hidden,
        activation=None if own else settings.activation or ("tanh" if flat else "relu"),
        layer_norm=bool(settings.layer_norm),
        virtual_batch_norm=kind == "nature-cnn" if norm is None else norm,
        normalise_observations=normalises if (x := settings.normalise_observations) is None else x,
        compress_observations=flat and settings.compress_observations,
        sample_actions=bool(settings.sample_actions),
    )


_LEAST_LOG_STD = math.log(1e-6)

Distribution = Callable[[Params, jax.Array], Gaussian]
"""Weights and observations [..., O] to the distribution of actions."""


class GaussianPolicy(nn.Module):
    """Observations [..., O] to a `Gaussian`, with Xavier weights."""

    action_size: int
    hidden: tuple[int, ...] = (100, 100)
    initial_std: float = 1.0
    squashed: bool = False
    """Whether the mean passes through a tanh."""

    @nn.compact
    def __call__(self, observations: jax.Array) -> Gaussian:
        xavier = nn.initializers.xavier_uniform()
        x = observations
        for i, width in enumerate(self.hidden):
            x = nn.relu(nn.Dense(width, kernel_init=xavier, name=f"hidden_{i}")(x))
        mean = nn.Dense(self.action_size, kernel_init=xavier, name="mean")(x)
        first = nn.initializers.constant(math.log(self.initial_std))
        log_std = self.param("log_std", first, (self.action_size,))
        return Gaussian(
            jnp.tanh(mean) if self.squashed else mean, jnp.maximum(log_std, _LEAST_LOG_STD)
        )

    @nn.nowrap
    def initial(self, key: jax.Array, observation_size: int) -> Params:
        """Fresh weights."""
        return self.init(key, jnp.zeros(observation_size))["params"]

    @nn.nowrap
    def distribution(self, params: Params, observations: jax.Array) -> Gaussian:
        """The distribution of actions under `params`."""
        return Gaussian(*self.apply({"params": params}, observations))
