"""`goal-search`: `sac` learns one policy for all of a family's goals, with the goal as an input.

That input is then a policy embedding, in which meta/goal_search.py adapts to a hidden goal.
"""

from collections.abc import Mapping
from typing import Any

import jax

from jaxsaerl.algorithms.off_policy import OffPolicyState
from jaxsaerl.algorithms.sac import Sac
from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.envs.base import Environment
from jaxsaerl.envs.tasks.family import TaskFamily
from jaxsaerl.envs.tasks.goal_space import GoalSpace
from jaxsaerl.meta import specialists
from jaxsaerl.meta.adapted import draw_tasks
from jaxsaerl.meta.goal_search import usual_episodes
from jaxsaerl.meta.goal_tester import on_tasks
from jaxsaerl.meta.players import Players
from jaxsaerl.meta.sampler import Stream
from jaxsaerl.policies.saved import SavedPolicy
from jaxsaerl.rollout.base import Collector

CHECK_TASKS = 10


class GoalSearch(Sac):
    def __init__(
        self, settings: Mapping[str, Any], env: Environment, family: TaskFamily, goals: GoalSpace
    ) -> None:
        """`env` is the `conditioned` family, whose stored steps are drawn with new goals."""
        super().__init__(settings, env)
        self._family, self._goals, self._players = family, goals, Players(family, rollouts=1)

    def test(self, state: OffPolicyState, collector: Collector) -> dict[str, float]:
        """The return after adapting to held-out tasks, and with their goals known."""
        key, own = jax.random.key(collector.seed), specialists.Specialists.unpack(self.saved(state))
        tasks = draw_tasks(self._family, key, Stream.CHECK, CHECK_TASKS)
        episodes = usual_episodes(own.goals.size)
        _, (fresh,), _, oracle = on_tasks(self._players, own, *tasks, episodes, False)
        return {
            "test_return": float(mean_of_known(fresh.returns)),
            "test_oracle_return": float(mean_of_known(oracle.returns)),
        }

    def saved(self, state: OffPolicyState) -> SavedPolicy:
        return specialists.pack(super().saved(state), self._goals)
