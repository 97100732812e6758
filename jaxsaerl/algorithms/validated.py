"""Any algorithm, keeping its best policy by validation episodes in case the latest is worse."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.algorithms.base import Algorithm, Inputs, Metrics
from jaxsaerl.evolution import validation
from jaxsaerl.evolution.elite import Entrant
from jaxsaerl.evolution.validation import Best, Trend
from jaxsaerl.policies.policy import Context
from jaxsaerl.rollout.base import Collector, Request, Stream
from jaxsaerl.runtime import memory


class ValidatedState(NamedTuple):
    inner: Any
    elite: Best
    wait: jax.Array
    """Frames until the next validation."""
    left: jax.Array
    """Frames of the schedule."""
    trend: Trend


class Validated(Algorithm[ValidatedState]):
    """`inner` trains exactly as it would alone."""

    def __init__(self, inner: Algorithm) -> None:
        self.inner, self.settings, self.env = inner, inner.settings, inner.env
        self.policy, self.memory_share = inner.policy, inner.memory_share
        self.counted, self.cpu_options = inner.counted, inner.cpu_options
        self._rounds, episodes = validation.round_shape(self.settings["validation_episodes"])
        size = episodes * self.policy.episode_bytes
        self.memory_share += memory.share_of_device(
            {"validation: lower --validation-episodes": size}
        )
        self._request = Request(
            actor=self.policy,
            stream=Stream.VALIDATION,
            episodes=episodes,
            stall_steps=-(-self.settings.get("stall_frames", 0) // self.env.frames_per_step),
        )

    def step(self, state: ValidatedState, inputs: Inputs) -> tuple[ValidatedState, Metrics]:
        inner, metrics = self.inner.step(state.inner, inputs)
        frames = sum(jnp.sum(metrics.get(name, 0), dtype=float) for name in self.counted)
        episodes = metrics.get("episodes", jnp.size(metrics.get("returns", 0)))
        trend = state.trend.after(episodes, metrics.get("return_mean", jnp.nan))
        after = ValidatedState(inner, state.elite, state.wait - frames, state.left - frames, trend)
        return after, metrics | {"validation_return": jnp.nanmean(state.elite.returns)}

    def needs_host(self, state: ValidatedState) -> Any:
        return state.wait <= 0

    def after(self, state: ValidatedState, inputs: Inputs) -> tuple[ValidatedState, int, Metrics]:
        (vector, context), elite, spent = self.inner.reported(state.inner), state.elite, []

        def play_round(entrant: Entrant, index: int) -> np.ndarray:
            own = context._replace(moments=entrant.moments)
            played = inputs.collector.episodes(self._request, entrant.vector[None], own, index)
            spent.append(int(np.asarray(played.steps, np.int64).sum()) * self.env.frames_per_step)
            return np.asarray(played.returns[0])

        sources = [elite.holder] if self.settings["start_from"] and np.isnan(elite.mean) else []
        for entrant in (*sources, Entrant(vector, context.moments)):
            elite, score = validation.challenge(elite, entrant, partial(play_round, entrant))
        left = float(state.left) - sum(spent)
        wait = validation.frames_until_next(sum(spent), len(spent), self._rounds, left)
        trend = state.trend._replace(estimate=jnp.float32(score))
        after = ValidatedState(state.inner, elite, jnp.float32(wait), jnp.float32(left), trend)
        return after, sum(spent), {"validation_return": elite.mean}

    def _beginning(self, inner: Any) -> ValidatedState:
        vector, context = self.inner.reported(inner)
        elite = Best.none_yet(
            Entrant(vector, context.moments), self.settings["validation_episodes"]
        )
        left = jnp.float32(self.settings["schedule_frames"])
        return ValidatedState(inner, elite, jnp.float32(0), left, Trend.unknown())

    def init(self, collector: Collector) -> ValidatedState:
        return self._beginning(self.inner.init(collector))

    def starting_from(
        self, collector: Collector, vector: jax.Array, context: Context
    ) -> ValidatedState:
        return self._beginning(self.inner.starting_from(collector, vector, context))

    def reported(self, state: ValidatedState) -> tuple[Any, Context]:
        vector, context = self.inner.reported(state.inner)
        if state.trend.is_behind(state.elite, self.settings["stop_at"]):
            vector, moments = state.elite.holder
            context = context._replace(moments=moments)
        return vector, context

    def kept(self, state: ValidatedState) -> ValidatedState:
        return state._replace(inner=self.inner.kept(state.inner))

    def phase(self, step: int) -> tuple[int, int | None]:
        return self.inner.phase(step)

    def constants(self, seed: Any, phase: int) -> Any:
        return self.inner.constants(seed, phase)

    def before(self, state: ValidatedState, inputs: Inputs) -> tuple[ValidatedState, int]:
        inner, frames = self.inner.before(state.inner, inputs)
        return state._replace(inner=inner), frames
