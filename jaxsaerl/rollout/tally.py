"""The results of pooled envs, gathered on the host as they play."""

from typing import Any

import numpy as np

from jaxsaerl.envs.base import Environment, Stepped
from jaxsaerl.rollout.base import Episodes, Request, Transition, welford


class Tally:
    """Env i plays episode `i % episodes` of member `i // episodes`. Lanes write disjoint envs."""

    def __init__(self, env: Environment, request: Request, playing: np.ndarray) -> None:
        self._env, self._request = env, request
        count = request.members * request.episodes
        self.returns = np.where(playing, 0.0, np.nan).repeat(request.episodes)
        self.steps = np.zeros(count, np.int32)
        self._rewarded = np.zeros(count, np.int32)  # `steps`, as it was at the last reward.
        self._moments = np.zeros((2, count, *env.observation_shape)) if request.moments else None
        self._kept = np.s_[:, -1] if env.screen and request.kept_steps else np.s_[:]
        self._played: list[tuple[Any, ...]] = []
        self._info: dict[str, np.ndarray] = {}

    def deadlines(self, envs: np.ndarray) -> np.ndarray:
        """The steps after which `envs` are cut, unless a reward comes first."""
        patience = self._request.stall_steps or self._env.max_steps
        return np.minimum(self._rewarded[envs] + np.int64(patience), self._env.max_steps)

    def add_rewards(self, envs: np.ndarray, first: int, rewards: np.ndarray) -> None:
        """Count the steps from `first` on, whose `rewards` are [steps, envs]."""
        end, paid = first + len(rewards), rewards != 0
        self.returns[envs] += rewards.sum(axis=0, dtype=float)
        self.steps[envs] = end
        if paid.any():
            last = end - paid[::-1].argmax(axis=0)
            self._rewarded[envs] = np.where(paid.any(axis=0), last, self._rewarded[envs])

    def add(
        self, envs: np.ndarray, t: int, before: np.ndarray, actions: np.ndarray, outcome: Stepped
    ) -> np.ndarray:
        """Count step `t` of `envs`, and return which of them go on."""
        self.returns[envs] += outcome.rewards
        self.steps[envs] = t + 1
        if self._request.stall_steps:
            self._rewarded[envs[outcome.rewards != 0]] = t + 1
            stalled = self._rewarded[envs] <= t + 1 - self._request.stall_steps
            outcome = outcome._replace(truncated=outcome.truncated | stalled)
        for name, values in outcome.info().items() if self._request.info else ():
            last, total = self._info.setdefault(name, np.full((2, len(self.steps)), np.nan))
            given = ~np.isnan(values)
            last[envs[given]] = values[given]
            total[envs[given]] = np.nan_to_num(total[envs[given]]) + values[given]
        if self._moments is not None:
            with np.errstate(all="ignore"):  # The normaliser leaves out what is not finite.
                mean, variance = self._moments[:, envs]
                self._moments[:, envs] = welford(mean, variance, self._request.view(before), t + 1)
        if self._request.transitions and t < (self._request.kept_steps or self._env.max_steps):
            # Copies, because a pool's arrays are views that keep its whole buffer alive.
            first = before[self._kept].copy() if t == 0 else None
            kept = (part.copy() for part in (outcome.observations[self._kept], *outcome[1:4]))
            self._played.append((envs, t, first, actions, *kept))
        return np.isfinite(outcome.rewards) & ~(outcome.terminated | outcome.truncated)

    def _transitions(self) -> Transition:
        env, shape = self._env, (len(self.steps), self._request.kept_steps or self.steps.max())
        one = np.empty((0, *env.observation_shape))[self._kept].shape[1:]
        seen: np.ndarray = np.zeros((shape[0], shape[1] + 1, *one), env.observation_dtype)
        taken = np.zeros((*shape, *env.actions.shape), env.actions.dtype)
        rewards, terminated = np.zeros(shape, np.float32), np.zeros(shape, bool)
        cut = np.zeros(shape, bool)
        while self._played:
            envs, t, first, actions, after, reward, ended, stopped = self._played.pop()
            if first is not None:
                seen[envs, 0] = first
            seen[envs, t + 1], taken[envs, t] = after, actions
            rewards[envs, t], terminated[envs, t], cut[envs, t] = reward, ended, stopped
        times = np.arange(shape[1])
        live = times < self.steps[:, None]
        truncated = live & ~terminated & (cut | (times + 1 == env.max_steps))
        return Transition(seen, taken, rewards, terminated, truncated, live)

    def result(self) -> Episodes:
        def by_member(array: np.ndarray) -> np.ndarray:
            return array.reshape(self._request.members, self._request.episodes, *array.shape[1:])

        with np.errstate(over="ignore"):
            returns = self.returns.astype(np.float32)
            moments: Any = [] if self._moments is None else self._moments.astype(np.float32)
        returns[~np.isfinite(returns)] = np.nan
        parts: list[Any] = [by_member(part) for part in (returns, self.steps, *moments)]
        info = {
            name: {"last": by_member(last), "sum": by_member(total)}
            for name, (last, total) in self._info.items()
        }
        result = Episodes(*parts)._replace(info=info if self._request.info else None)
        if not self._request.transitions:
            return result
        return result._replace(transitions=Transition(*map(by_member, self._transitions())))
