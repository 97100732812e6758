"""One timed run of `time_to_return.py`, in a new process of either Python environment.

Each library's function trains, and at every so many frames hands `check` a function that plays the
test episodes. No library is imported until it is asked for, since that is part of its time.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from typing import Any, NamedTuple, NoReturn

Check = Callable[[int, Callable[[], float]], None]


class Run(NamedTuple):
    library: str
    algorithm: str
    env: str
    frames: int
    check_every: int
    episodes: int
    seed: int
    settings: dict[str, Any]


def ours(run: Run, check: Check) -> None:
    from jaxsaerl.cli.main import start_sooner

    start_sooner()  # As the command line does.
    import jaxsaerl

    test = jaxsaerl.Algorithm.test

    def checked(algorithm: Any, state: Any) -> dict[str, float]:
        check(int(state.frames), lambda: test(algorithm, state)["test_return"])
        return {"test_return": 0.0}

    jaxsaerl.Algorithm.test = checked
    jaxsaerl.train(
        run.algorithm,
        env=run.env,
        frames=run.frames,
        seed=run.seed,
        test_every=run.check_every,
        test_episodes=run.episodes,
        out=tempfile.mkdtemp(),
        quiet=True,
        **run.settings,
    )


def rejax(run: Run, check: Check) -> None:
    import gymnax
    import jax
    import jax.numpy as jnp
    from rejax import get_algo
    from rejax.evaluate import evaluate

    made, params = gymnax.make(run.env)

    class OneEnd(type(made)):
        """Rejax expects the step of older gymnax, which gave one flag for either kind of end."""

        def step(self, *arguments: Any) -> tuple[Any, ...]:
            *first, terminated, truncated, info = super().step(*arguments)
            return *first, terminated | truncated, info

    env = OneEnd()
    agent = get_algo(run.algorithm).create(env=env, total_timesteps=run.frames, **run.settings)
    iterations = -(-run.check_every // (agent.num_envs * getattr(agent, "num_steps", 1)))

    def typed(state: Any) -> Any:
        """A weak type that changed would have `advance` compiled twice."""
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)

    @partial(jax.jit, donate_argnums=0)
    def advance(state: Any) -> Any:
        return typed(jax.lax.fori_loop(0, iterations, lambda _, x: agent.train_iteration(x), state))

    @jax.jit
    def test(state: Any) -> jax.Array:
        def greedy(seen: jax.Array, _: jax.Array) -> jax.Array:
            """Its own test of PPO samples the actions, and so reaches a target later."""
            if agent.normalize_observations:
                seen = agent.normalize_obs(state.obs_rms_state, seen)
            choices = agent.actor.apply(state.actor_ts.params, seen[None], method="_action_dist")
            return choices.mode().squeeze()

        act = greedy if run.algorithm == "ppo" else agent.make_act(state)
        key, limit = jax.random.key(run.seed + 1000), params.max_steps_in_episode
        return evaluate(act, key, env, params, run.episodes, limit)[1].mean()

    state = jax.jit(lambda key: typed(agent.init_state(key)))(jax.random.PRNGKey(run.seed))
    while state.global_step.item() < run.frames:
        state = advance(state)
        check(state.global_step.item(), partial(test, state))


def _mean_return(env: Any, act: Callable[[Any], Any], run: Run) -> float:
    total = 0.0
    for episode in range(run.episodes):
        (seen, _), ended = env.reset(seed=1000 + episode), False
        while not ended:
            seen, reward, *ends, _ = env.step(act(seen))
            total, ended = total + reward, any(ends)
    return total / run.episodes


def sbx(run: Run, check: Check) -> None:
    import gymnasium
    from stable_baselines3.common.env_util import make_vec_env

    settings, name = dict(run.settings), run.env.removeprefix("mujoco:")
    envs = make_vec_env(name, settings.pop("n_envs", 1), seed=run.seed)
    kind = getattr(import_module("sbx"), run.algorithm)
    model, env = kind("MlpPolicy", envs, seed=run.seed, **settings), gymnasium.make(name)
    test = partial(_mean_return, env, lambda x: model.predict(x, deterministic=True)[0], run)

    def after_a_step(*_: Any) -> bool:
        if model.num_timesteps % run.check_every < envs.num_envs:
            check(model.num_timesteps, test)
        return True

    model.learn(run.frames, callback=after_a_step)


def rltools(run: Run, check: Check) -> None:
    import gymnasium

    def make() -> Any:
        env = gymnasium.wrappers.RescaleAction(
            gymnasium.make(run.env.removeprefix("mujoco:")), -1, 1
        )
        env.reset(seed=run.seed)
        return env

    kind = getattr(import_module("rltools"), run.algorithm)
    module = kind(make, enable_evaluation=False, STEP_LIMIT=run.frames, **run.settings)
    state, env = module.State(run.seed), make()
    for frames in range(1, run.frames + 1):
        state.step()
        if frames % run.check_every == 0:
            check(frames, partial(_mean_return, env, state.action, run))


def _cpu_seconds() -> float:
    """With those of finished children, such as a C++ compiler."""
    return time.process_time() + os.times().children_user + os.times().children_system


def main(run: Run, target: float, most_seconds: float, started: float) -> NoReturn:
    """Print the time to `target` as JSON, or how far the run came. Checks are not counted."""
    result: dict[str, Any] = {}
    uncounted = {"cpu": 0.0, "wall": started}

    def end() -> NoReturn:
        package = {"ours": "jaxsaerl", "sbx": "sbx-rl"}.get(run.library, run.library)
        print(json.dumps(result | {"version": metadata.version(package)}), flush=True)
        os._exit(0)

    def check(frames: int, test: Callable[[], float]) -> None:
        before = {"cpu": _cpu_seconds(), "wall": time.time()}
        result.update({name: round(before[name] - uncounted[name], 2) for name in before})
        score = float(test())
        result.update(frames=frames, score=round(score, 1), reached=score >= target)
        if result["reached"] or result["cpu"] > most_seconds:
            end()
        uncounted["cpu"] += _cpu_seconds() - before["cpu"]
        uncounted["wall"] += time.time() - before["wall"]

    {"ours": ours, "rejax": rejax, "sbx": sbx, "rltools": rltools}[run.library](run, check)
    end()


if __name__ == "__main__":
    fields, *limits = json.loads(sys.argv[1])
    main(Run(*fields), *limits)
