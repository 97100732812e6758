"""The user's own Flax module as a policy."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import Environment
from jaxsaerl.policies.network import SCREEN_SCALE
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.policies.recurrent import RecurrentPolicy
from jaxsaerl.settings import own
from jaxsaerl.settings.environment import PolicySettings


class ModulePolicy(Policy):
    """The module maps float32 observations [n, ...] to outputs [n, actions]. Vectors come
    normalised, and Atari's screens as [n, 84, 84, 4] between 0 and 1."""

    def _make_network(self) -> Any:
        name, wanted = self.settings.network, (2, self.env.actions.size)
        module = own.part("network", name, "init", "apply")
        try:
            outputs, variables = jax.eval_shape(
                lambda: module.init_with_output(jax.random.key(0), self._blank(2))
            )
        except Exception as error:
            raise InputError(
                f"--network {name} fails on observations of the shape {self._blank(2).shape}: "
                f"{type(error).__name__}: " + str(error).partition("\n")[0]
            ) from error
        if (shape := getattr(outputs, "shape", type(outputs).__name__)) != wanted:
            raise InputError(
                f"--network {name} gives {shape} for 2 observations, and the actions need "
                f"{wanted}: a score for each discrete action, or a value for each continuous one."
            )
        if set(variables) != {"params"}:
            raise InputError(
                f"--network {name} has the variables {sorted(variables)}. A policy needs params, "
                "and can keep no other state."
            )
        return module

    def _inputs(self, observations: jax.Array) -> jax.Array:
        x = observations.astype(jnp.float32)
        return x.transpose(0, 2, 3, 1) * SCREEN_SCALE if self.env.screen else x

    def _blank(self, count: int) -> jax.Array:
        return self._inputs(jnp.zeros((count, *self.env.observation_shape)))

    def _flax_params(self, key: jax.Array) -> dict[str, jax.Array]:
        return traverse_util.flatten_dict(self.network.init(key, self._blank(1))["params"], sep="/")

    def prepare(self, member: jax.Array, context: Context) -> Any:
        return self.variables(member, context), context.moments

    def forward(self, weights: Any, observations: jax.Array) -> jax.Array:
        (variables, moments), x = weights, self.view(self._inputs(observations))
        return self.network.apply(variables, x if moments is None else moments.standardise(x))

    def outputs(self, vector: jax.Array, context: Context, observations: jax.Array) -> jax.Array:
        return self.forward(self.prepare(vector, context), observations)


def make_policy(settings: PolicySettings, env: Environment) -> Policy:
    if settings.network == "gru":
        return RecurrentPolicy(settings, env)
    return (ModulePolicy if own.is_own(settings.network) else Policy)(settings, env)
