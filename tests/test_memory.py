"""--history and --network gru, on a task that needs one of them; and delayed rewards."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from puzzles import Cue
from toys import compiled_walk, pooled_walk

import jaxsaerl
from jaxsaerl.envs.load import delayed, with_history
from jaxsaerl.policies.baselines import ConstantActor
from jaxsaerl.rollout import make_collector
from jaxsaerl.rollout.base import Request


def held(env, action):
    request = Request(actor=ConstantActor(env), transitions=True)
    played = make_collector(env, 0).episodes(request, jnp.array([[action]]), None, 0)
    steps = int(played.steps[0, 0])
    seen, _, rewards, *_ = (np.asarray(part[0, 0]) for part in played.transitions)
    return seen[: steps + 1], rewards[:steps]


@settings(max_examples=5)
@given(st.integers(2, 4), st.integers(1, 8), st.sampled_from([0.25, 1.0]))
def test_wrappers_keep_the_time_limit_and_the_return(length, limit, speed):
    steps = min(limit, int(3 / speed))
    places = [0] * length + [speed * (t + 1) for t in range(steps)]
    for walk in (compiled_walk, pooled_walk):
        seen, rewards = held(delayed(with_history(walk(limit), length)), speed)
        assert seen.tolist() == [places[t : t + length] for t in range(steps + 1)]
        assert rewards.tolist() == [0] * (steps - 1) + [speed * steps]


def share_right(policy):
    env, right = Cue(), 0
    for seed in range(100):
        seen, _ = env.reset(seed=seed)
        policy.reset()
        for _ in range(3):
            seen, reward, *_ = env.step(policy(seen))
        right += reward
    return right / 100


@pytest.mark.parametrize(
    ("memory", "solved"), [({"network": "gru"}, True), ({"history": 3}, True), ({}, False)]
)
def test_only_memory_solves_a_task_that_needs_it(memory, solved, tmp_path):
    frames = 20_000 if "network" in memory else 3000
    algorithm = "pe-saerl" if "network" in memory else "saerl"
    run = jaxsaerl.train(algorithm, env=Cue, frames=frames, workers=1, **memory, out=tmp_path)
    right = share_right(jaxsaerl.load_policy(tmp_path))
    assert run["test_return"] == right == 1 if solved else right < 0.65


def test_a_compiled_gru_remembers_as_the_loaded_policy_does(tmp_path):
    name = "MemoryChain-bsuite"
    run = jaxsaerl.train(
        "ces", env=name, network="gru", population=32, episodes=8, frames="60k", out=tmp_path
    )
    assert run["test_return"] == 1
    policy, (env, params) = jaxsaerl.load_policy(tmp_path), gymnax.make(name)
    for key in jax.random.split(jax.random.key(0), 8):
        (seen, state), ended = env.reset(key, params), False
        policy.reset()
        while not ended:
            seen, state, reward, ended, *_ = env.step(key, state, policy(seen), params)
        assert reward == 1


@pytest.mark.parametrize(
    ("algorithm", "given", "cause"),
    [
        ("dqn", {"network": "gru"}, "Use pe-saerl, ncs or ces, or --history"),
        ("ppo", {"network": "gru"}, "by evolution"),
        ("pe-saerl", {"network": "gru", "surrogate": "critic"}, "by evolution"),
        ("ces", {"network": "gru", "rank": 1}, "by evolution"),
        ("ncs", {"network": "gru", "hidden": []}, "width for its memory"),
        ("saerl", {"env": "atari:Pong", "history": 2}, "already holds four frames"),
    ],
)
def test_what_is_not_supported_is_refused_before_any_writing(algorithm, given, cause, tmp_path):
    with pytest.raises(jaxsaerl.InputError, match=cause):
        jaxsaerl.train(algorithm, **{"env": "CartPole-v1"} | given, frames=1, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())
