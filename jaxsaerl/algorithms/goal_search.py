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
from jaxsaerl.envs.families import GoalSpace, TaskFamily
from jaxsaerl.meta.goal_search import GoalSearcher
from jaxsaerl.meta.models import GoalPolicy
from jaxsaerl.meta.sampler import MetaStream, draw_tasks
from jaxsaerl.policies.saved import SavedPolicy
from jaxsaerl.rollout.base import Collector

CHECK_TASKS = 10


class GoalSearch(Sac):
    def __init__(
        self, settings: Mapping[str, Any], env: Environment, family: TaskFamily, goals: GoalSpace
    ) -> None:
        """`env` is the `conditioned` family, whose stored steps are drawn with new goals."""
        super().__init__(settings, env)
        self._family, self._goals, self._searcher = family, goals, GoalSearcher(family, 1)

    def test(self, state: OffPolicyState, collector: Collector) -> dict[str, float]:
        """The return after adapting to held-out tasks, and with their goals known."""
        key, own = jax.random.key(collector.seed), GoalPolicy.unpack(self.saved(state))
        tasks = draw_tasks(self._family, key, MetaStream.CHECK, CHECK_TASKS)
        found = self._searcher.on_goals(own, *tasks, every=False)
        return {
            "test_return": float(mean_of_known(found.fresh[-1].returns)),
            "test_oracle_return": float(found.notes["oracle_return"]),
        }

    def saved(self, state: OffPolicyState) -> SavedPolicy:
        return GoalPolicy.pack(super().saved(state), self._goals)
