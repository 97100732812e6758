"""`pe-saerl --surrogate model`: the search runs in a learned model, and only its result plays.

A step is one real episode. After some random play, they come in rounds on one start each: first
the elite, and then challengers from the model. One whose real return is no less replaces the elite.
A round ends early if the model finds nothing that it rates as highly as the elite.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.algorithms.assembly import assemble, fit_in_memory
from jaxsaerl.algorithms.base import Algorithm, Inputs, Metrics, Source
from jaxsaerl.algorithms.evolution import Evolution
from jaxsaerl.algorithms.generation import Outcome, PeSaerlState, Proposal
from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.base import Environment
from jaxsaerl.learner.experience import Experience
from jaxsaerl.learner.replay import Replay
from jaxsaerl.policies.baselines import RandomActor
from jaxsaerl.policies.normaliser import Moments, merge
from jaxsaerl.policies.policy import Context
from jaxsaerl.rollout.base import Episodes, Request
from jaxsaerl.rollout.compiled import CompiledCollector
from jaxsaerl.runtime import compilation, loops
from jaxsaerl.search.elite import Candidate
from jaxsaerl.search.model import NETWORKS, Ensemble
from jaxsaerl.settings.algorithms import EvolutionConfig

_POLICY, _MODEL, _RANDOM, _SEARCH = range(4)
_HIDDEN = (32,)
_RANDOM_STEPS = 200
_EPISODES_A_START = 3
_UPDATES = 1000
# Imagined episodes in each network that decide who plays. They must meet the rare, hard starts.
_RATING_EPISODES = 64
# What an explorer is paid for the networks' disagreement, in deviations of the reward.
_CURIOSITY = 50.0
# A search keeps this share of the elite's weights, which would otherwise grow until they saturate.
_KEPT = 0.7
# Mutations shrink to this share during a search, or its centre could fail where they all succeed.
_LAST_SPREAD = 0.25
# Fitting and searching take their full length while an episode adds this share to the stored steps,
# and then shrink with that share, down to the second of these.
_NEWS, _LEAST_EFFORT = 0.1, 0.1


class ModelBasedState(NamedTuple):
    experience: Experience
    model: Any
    """The ensemble's weights."""
    elite: Candidate
    elite_return: jax.Array
    """On this round's start, or NaN."""
    trials: jax.Array
    """Episodes on this round's start."""
    searches: jax.Array
    last_steps: jax.Array
    """Of the latest episode."""


class ModelBased(Algorithm[ModelBasedState]):
    Config = EvolutionConfig
    config: EvolutionConfig
    long_steps, own_return = True, "elite_return"

    @classmethod
    def resolve(cls, config: EvolutionConfig, env: Environment) -> EvolutionConfig:
        if len(env.observation_shape) > 1:
            raise InputError(
                f"--surrogate model predicts vectors, and these observations have the shape "
                f"{env.observation_shape}. Use --surrogate critic."
            )
        if config.hidden is None and config.network in (None, "mlp"):
            config = replace(config, hidden=_HIDDEN)
        return Evolution.resolve(config, env)

    def setup(self) -> None:
        config, env, policy = self.config, self.env, self.policy
        kept = min(env.max_steps, config.replay_size - 1)  # Only one episode plays at a time.
        self._replay = Replay(env, config.replay_size).for_steps(config.planned_frames + kept)
        sized = replace(config, replay_size=self._replay.capacity).parts
        chunk, self.memory_share = fit_in_memory(sized, config, policy, config.test_episodes)
        self.config, self._ensemble = replace(config, chunk=chunk), Ensemble(self._replay)
        alone = replace(config, surrogate="none", surrogate_generations=0, spoil="none")
        self.method = assemble(alone.parts, policy.size)
        self._imagined = Request(
            actor=policy, members=config.parts.members, episodes=config.episodes, chunk=chunk
        )
        self._real = Request(
            actor=policy,
            stall_steps=self.stall_steps,
            moments=True,
            view=policy.view,
            transitions=True,
            kept_steps=kept,
        )
        self._random = replace(self._real, actor=RandomActor(env))

    def start(self, inputs: Inputs) -> ModelBasedState:
        vector = self.policy.initial(inputs.key(_POLICY), self.config.initial_range or 0)
        return self.start_from(inputs, (vector, self.policy.blank_context()))

    def start_from(self, inputs: Inputs, source: Source) -> ModelBasedState:
        vector, context = source
        return ModelBasedState(
            Experience.none_yet(self._replay, self.policy)._replace(context=context),
            self._ensemble.init(inputs.key(_MODEL)),
            Candidate(vector, context.moments),
            jnp.float32(jnp.nan),
            jnp.int32(0),
            jnp.int32(0),
            jnp.int32(0),
        )

    def update(self, inner: ModelBasedState, inputs: Inputs) -> tuple[ModelBasedState, Metrics]:
        def play(request: Request, member: Any, context: Any, round_: Any) -> Episodes:
            return inputs.collector.episodes(request, member[None], context, round_)

        def at_random() -> tuple[ModelBasedState, Metrics]:
            played = play(self._random, inputs.key(_RANDOM), None, inputs.step)
            return self._stored(inner, played)

        def trial() -> tuple[ModelBasedState, Metrics]:
            place = inner.trials % _EPISODES_A_START
            searches = inner.searches + (place > 0)
            model, policy, is_new = loops.when(
                place > 0,
                lambda: self._challenger(inputs.key(_SEARCH), inner),
                (inner.model, inner.elite, np.False_),
            )
            place *= is_new
            context = Context(policy.moments, None)
            played = play(self._real, policy.vector, context, inputs.step - place)
            state, metrics = self._stored(inner, played)
            score = metrics["return_mean"]
            wins = (place == 0) | (score >= jnp.fmax(inner.elite_return, -jnp.inf))
            elite, score = loops.choose(wins, (policy, score), (inner.elite, inner.elite_return))
            state = state._replace(model=model, elite=elite, elite_return=score)
            return state._replace(trials=place + 1, searches=searches), metrics

        ready = inner.experience.steps >= _RANDOM_STEPS
        result = inner, {"frames": np.uint32(0), "return_mean": np.float32(0)}
        state, metrics = loops.when(ready, trial, loops.when(~ready, at_random, result))
        return state, metrics | {"episodes": 1, "elite_return": state.elite_return}

    @compilation.method()
    def _stored(self, state: ModelBasedState, played: Episodes) -> tuple[ModelBasedState, Metrics]:
        assert played.transitions
        sound, steps = jnp.isfinite(played.returns[0]), played.steps[0]
        experience = state.experience.with_episodes(self._replay, played.transitions, sound)
        if (moments := experience.context.moments) is not None:
            seen = Moments(steps, played.observation_mean[0], played.observation_variance[0])
            context = Context(merge(moments, seen, sound), None)
            experience = experience._replace(context=context)
        metrics = {"frames": self.frames_of(played), "return_mean": played.returns[0, 0]}
        return state._replace(experience=experience, last_steps=steps[0]), metrics

    @compilation.method(cpu_options=compilation.ONE_CORE)
    def _challenger(self, key: jax.Array, state: ModelBasedState) -> tuple[Any, Candidate, Any]:
        """The refitted model, the policy that it rates highest, and whether that is new. Beside the
        elite stand two searches: one from near it, and one from weights in none of its optima."""
        fit, draw, search, rate = jax.random.split(key, 4)
        effort = jnp.clip(state.last_steps / state.experience.steps / _NEWS, _LEAST_EFFORT, 1)
        data, context = self._ensemble.data(state.experience), state.experience.context
        model = self._ensemble.fit(fit, state.model, data, jnp.ceil(effort * _UPDATES))
        # Searches 1, 4, 16 and so on explore, and all do while there is nothing to gain.
        flat = data.rewards_alike | state.experience.rewards.all_zero
        curiosity = _CURIOSITY * (flat | (state.searches + 1 == 4 ** jnp.arange(16)).any())
        new = self.policy.initial(draw, self.config.initial_range or 0)
        near = new + _KEPT**effort * (state.elite.vector - new)
        world = partial(self._ensemble.environment, model, data, curiosity=curiosity)
        generations = jnp.ceil(effort * self.config.surrogate_generations)
        centres = jax.lax.map(
            partial(self._search, search, world, context, generations), jnp.stack([near, new])
        )
        found = (Candidate(centre, context.moments) for centre in centres)
        rivals = jax.tree.map(lambda *x: jnp.stack(x), *found, state.elite)
        ratings = jax.lax.map(partial(self._rating, rate, world), rivals)
        best = jnp.nanargmax(ratings) % len(ratings)  # If all are NaN, its -1 is the elite.
        return model, jax.tree.map(itemgetter(best), rivals), best < len(centres)

    def _rating(self, key: jax.Array, world: Callable, policy: Candidate) -> jax.Array:
        request = replace(self._imagined, members=1, episodes=_RATING_EPISODES)

        def in_network(number: jax.Array) -> jax.Array:
            seed, context = jax.random.bits(key) + number, Context(policy.moments, None)
            collector = CompiledCollector(world(number), seed)
            return collector.episodes(request, policy.vector[None], context, 0).returns

        return jax.lax.map(in_network, jnp.arange(NETWORKS, dtype=jnp.uint32)).mean()

    def _search(
        self, key: jax.Array, world: Callable, context: Context, generations: Any, first: jax.Array
    ) -> jax.Array:
        """The centre, averaged over the last quarter of the generations. Each plays the next
        network, so that no one network's errors are exploited for long."""
        method, (draw, init, key) = self.method, jax.random.split(key, 3)
        basis, averaged = method.decoding.draw(draw), jnp.ceil(generations / 4)

        def generation(carry: tuple[PeSaerlState, Any]) -> tuple[PeSaerlState, Any]:
            search, sums = carry
            number = search.generation
            ask, play, tell = jax.random.split(jax.random.fold_in(key, number), 3)
            collector = CompiledCollector(world(number), jax.random.bits(play))
            centre = method.centre(search, basis)[None]
            spread = _LAST_SPREAD ** (number / generations)

            def evaluate(proposal: Proposal) -> Outcome:
                members = centre + spread * (proposal.vectors - centre)
                played = collector.episodes(self._imagined, members, context, 0)
                return Outcome(played.returns.mean(axis=1))

            search = method.generation((ask, tell), search, basis, evaluate)[0]
            latest = method.centre(search, basis)
            return search, sums + jnp.where(number >= generations - averaged, latest, 0)

        start = method.init(init, first[None]), jnp.zeros_like(first)
        return loops.repeat(generations, generation, start)[1] / averaged

    def policy_of(self, inner: ModelBasedState) -> tuple[Any, Context]:
        return inner.elite.vector, Context(inner.elite.moments, None)

    def without_bulk(self, inner: ModelBasedState) -> ModelBasedState:
        return inner._replace(experience=None, model=None)  # type: ignore[arg-type]
