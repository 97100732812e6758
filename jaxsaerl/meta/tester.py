"""Meta-testing: runs a method by name, on held-out goals or a given one, and reports."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxsaerl.base.estimates import interval, mean_of_known
from jaxsaerl.envs.tasks.family import TaskFamily
from jaxsaerl.meta import assemble
from jaxsaerl.meta.adapted import AdaptedPolicy, checked_goal, draw_tasks, fresh_returns
from jaxsaerl.meta.methods import Adapted, Trial
from jaxsaerl.meta.sampler import Stream, take
from jaxsaerl.meta.saved import Models
from jaxsaerl.policies.gaussian import Params
from jaxsaerl.settings.meta import AdaptSettings, MamlSettings, TaskSettings

_PAPER_CANDIDATES = 14
# maml-long tries these shares of the inner rate, on at most this many tasks of its own.
_TUNING_SHARES = (1, 0.3, 0.1, 0.03, 0.01)
_TUNING_TASKS = 10


class Tester:
    """A run's models with the simulator to adapt them on, `count` tasks at a time."""

    __test__ = False  # for pytest

    def __init__(
        self,
        family: TaskFamily,
        models: Models,
        tasks: TaskSettings,
        training: MamlSettings,
        how: AdaptSettings,
        count: int,
    ) -> None:
        assert training.inner_rate is not None and training.rollouts is not None
        self.tasks, self.rollouts = tasks, training.rollouts
        self._family, self._models, self._count, self._steps = family, models, count, how.steps
        self._key, self._first_rate = jax.random.key(how.seed), training.inner_rate
        self._later_rate = how.later_rate or self._first_rate * tasks.defaults.later_share
        self._candidates = len(models.iterations) - 1 or _PAPER_CANDIDATES
        self._esnps_steps = (2 * self._candidates + 1) * how.steps
        kept = how.steps + 1 if how.method == "maml" else 2 * self._esnps_steps
        self._sampler = assemble.sampler(family, training, count, 1, kept)

    def test(self, how: AdaptSettings) -> dict[str, Any]:
        """Run a method on the held-out tasks. `how` keeps this tester's steps, rate and seed."""
        adapted, notes = self._run(self._held_out, how)
        return _report(adapted, self.rollouts) | notes | {"goals": np.asarray(self._held_out.goals)}

    def adapt(self, goal: ArrayLike, how: AdaptSettings) -> AdaptedPolicy:
        """Run a method on one goal."""
        keys, like = self._draw(Stream.TEST, 1)
        adapted, _ = self._run(self._trial(keys, checked_goal(goal, like[0])[None]), how)
        returns = [float(summary.returns[0]) for summary in adapted.fresh]
        # Later steps can make things worse. Among equals the latest is taken.
        step = len(returns) - 1 - int(np.nan_to_num(returns, nan=-np.inf)[::-1].argmax())
        network, cost = self._models.network, adapted.cost
        spent = cost.gradient_steps, int(cost.frames[0]), cost.batches * self.rollouts
        actions = {"low": [-1.0] * network.action_size, "high": [1.0] * network.action_size}
        spaces = {"observations": [self._models.observation_size], "actions": actions}
        spaces |= {"screen": False, "raw": {}}  # type: ignore[dict-item]
        return AdaptedPolicy(network, take(adapted.params[step], 0), returns, *spent, step, spaces)

    @property
    def base(self) -> Params:
        return take(self._models.params, 0)

    @cached_property
    def _held_out(self) -> Trial:
        return self._trial(*self._draw(Stream.TEST, self._count))

    def _draw(self, stream: Stream, count: int) -> tuple[jax.Array, jax.Array]:
        return draw_tasks(self._family, self._key, stream, count)

    def _trial(self, keys: jax.Array, goals: jax.Array) -> Trial:
        rates = (self._first_rate, self._later_rate)
        return Trial(self._sampler, self._models.params, goals, keys, self._steps, rates)

    def _run(self, trial: Trial, how: AdaptSettings) -> tuple[Adapted, dict[str, Any]]:
        notes = {"later_rate": self._later_rate}
        match how.method:
            case "maml":
                return trial.maml(), notes
            case "psne":
                return trial.psne(how.sigma, self._candidates), notes
            case "best-specialist":
                return trial.best_specialist(), notes
            case "maml-long":
                notes = {"later_rate": how.later_rate} if how.later_rate else self._tune()
                return trial.maml_long(self._esnps_steps, notes["later_rate"]), notes
            case _:
                difference, simplified = how.noise == "difference", how.method == "esnps-simple"
                return trial.esnps(how.alpha, how.delta, difference, simplified), notes

    def _tune(self) -> dict[str, Any]:
        """The later rate at which maml-long ends best, on tasks that the test does not use."""
        trial = self._trial(*self._draw(Stream.TUNING, min(_TUNING_TASKS, -(-self._count // 4))))
        rates = [self._first_rate * share for share in _TUNING_SHARES]
        returns, frames = [], 0
        for rate in rates:
            adapted = trial.maml_long(self._esnps_steps, rate)
            returns.append(float(adapted.fresh[-1].returns.mean()))  # NaN if any task diverged
            frames += int(adapted.cost.frames.sum())
        best = rates[int(np.argmax(np.nan_to_num(returns, nan=-np.inf)))]
        return {
            "later_rate": best,
            "tuning": {"rates": rates, "returns": returns, "frames": frames},
        }


def _report(adapted: Adapted, rollouts: int) -> dict[str, Any]:
    report = fresh_returns(adapted.fresh) | {
        "gradient_steps": adapted.cost.gradient_steps,
        "frames": float(adapted.cost.frames.mean()),
        "episodes": adapted.cost.batches * rollouts,
        "step_episodes": [batches * rollouts for batches in adapted.batches],
    }
    if adapted.selected is not None:
        report["selected_returns"] = mean_of_known(adapted.selected, axis=1)
        report["selected_intervals"] = [interval(row) for row in adapted.selected]
    if adapted.alpha is not None:
        report["task_alphas"] = np.asarray(adapted.alpha)
    return report
