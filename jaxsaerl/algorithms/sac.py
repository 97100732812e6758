"""`sac`: the actor-critic alone, for continuous actions. Its losses are in learner/losses.py."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxsaerl.algorithms.off_policy import OffPolicy
from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import Box, Environment
from jaxsaerl.learner.actor_critic import ActorCritic, ActorCriticState
from jaxsaerl.learner.critic import Critic
from jaxsaerl.learner.networks import Layers
from jaxsaerl.settings.learner import ActorCriticSettings, CriticNetworkSettings

# So wide that the loss is the squared error: the large errors at a fall are the ones that matter.
_HUBER_DELTA = 100.0
# Of the output layers' first weights. With none, Hopper more often learnt only to stand still.
_ACTOR_SCALE, _CRITIC_SCALE = 0.05, 0.3


class Sac(OffPolicy[ActorCriticState]):
    name = "sac"

    @classmethod
    def resolve(cls, settings: Mapping[str, Any], env: Environment) -> dict[str, Any]:
        if not isinstance(env.actions, Box):
            raise InputError(f"sac needs continuous actions. For {settings['env']}, use dqn.")
        return super().resolve(settings, env)

    def make_learner(self) -> ActorCritic:
        space = self.env.actions
        assert isinstance(space, Box)
        shape = CriticNetworkSettings.pick(self.settings)
        critic = Critic.beside(self.policy, self.critic_settings, shape)
        network = critic.network.clone(output_scale=_CRITIC_SCALE)
        return ActorCritic(
            Layers.like(self.policy, outputs=2 * space.size).clone(output_scale=_ACTOR_SCALE),
            replace(critic, network=network, huber_delta=_HUBER_DELTA),
            space,
            ActorCriticSettings.pick(self.settings),
            trained=bool(self.settings["start_from"]),
        )
