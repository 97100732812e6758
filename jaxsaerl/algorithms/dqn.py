"""`dqn`: the Q-learner alone, for discrete actions. Its loss is in learner/losses.py."""

from collections.abc import Mapping
from typing import Any

from jaxsaerl.algorithms.off_policy import OffPolicy
from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import Discrete, Environment
from jaxsaerl.learner.critic import Critic, CriticState
from jaxsaerl.learner.networks import Layers
from jaxsaerl.learner.q_learner import QLearner
from jaxsaerl.settings.learner import QLearnerSettings


class Dqn(OffPolicy[CriticState]):
    name = "dqn"

    @classmethod
    def resolve(cls, settings: Mapping[str, Any], env: Environment) -> dict[str, Any]:
        if not isinstance(env.actions, Discrete):
            raise InputError(f"dqn needs discrete actions. For {settings['env']}, use sac.")
        if settings["sample_actions"]:
            raise InputError("dqn's outputs are values, not odds. Leave out --sample-actions.")
        return super().resolve(settings, env)

    def make_learner(self) -> QLearner:
        network = Layers.like(self.policy, outputs=1 + self.env.actions.size)
        critic = Critic(self.env, network, count=1, target_rate=self.critic_settings.target_rate)
        return QLearner(critic, QLearnerSettings.pick(self.settings))
