"""Every algorithm as `init`, `step`, `run`, `act` and `evaluate`, under a user's own transforms."""

import csv
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from folders import metrics, results
from puzzles import Doors

import jaxsaerl as js

KEYS = jax.random.split(jax.random.key(0), 2)
SHORT = {"frames": 600, "hidden": [4], "max_episode_frames": 10}
LEARNER = {"batch_size": 8, "critic_updates": 0.125}
CRITIC = LEARNER | {"critic_hidden": [4]}
ON_POLICY = {"frames": 2048, "num_envs": 16, "segment": 32}
SETTINGS = {
    "saerl": CRITIC | {"population_share": 0.4, "probes": 16},
    "sac": CRITIC,
    "dqn": LEARNER | {"validation_episodes": 2},
    "ppo": ON_POLICY | {"epochs": 1, "minibatches": 2},
    "a3c": ON_POLICY,
    "pe-saerl": CRITIC | {"frames": 200, "probes": 8},
    "pe-saerl model": {"surrogate": "model", "frames": 240, "population": 4}
    | {"surrogate_generations": 20, "learning_rate": 0.01},
    "pe-fcps-ncs": {"frames": 1000, "code_size": 4, "phase": 2, "validation_episodes": 4},
    "ncs": {"virtual_batch_norm": True},
    "ces": {"population": 16},
}
META = {"iterations": 2, "meta_batch": 2, "rollouts": 2, "hidden": [4]}
slow = pytest.mark.slow


def made(name, env=None, **more):
    env = env or ("CartPole-v1" if name == "dqn" else "Pendulum-v1")
    settings = SHORT | SETTINGS[name] | more
    return getattr(js.algorithms, name.split()[0].replace("-", "_"))(env, **settings), env, settings


def by_hand(algorithm, seed, frames):
    state, rows = algorithm.init(jax.random.key(seed)), []
    while state.frames < frames:
        state, row = algorithm.step(state)
        rows.append(row)
    return state, rows


def check_train_is_stepping_by_hand(name, env, out):
    algorithm, env, settings = made(name, env)
    state, rows = by_hand(algorithm, 3, settings["frames"])
    run = js.train(name.split()[0], env=env, **settings, seed=3, test_episodes=2, out=out)
    assert [x["frames"] for x in metrics(out)] == np.cumsum([x["frames"] for x in rows]).tolist()
    returns = algorithm.evaluate(state, jax.random.key(3), episodes=2)
    assert returns.mean() == pytest.approx(run["test_return"], rel=1e-6)
    policy = js.load_policy(out)
    for seen in np.random.default_rng(0).normal(size=(4, *algorithm.env.observation_shape)):
        np.testing.assert_allclose(algorithm.act(state, seen), policy(seen), atol=1e-5)
    return algorithm, state


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=slow) if "model" in x else x for x in SETTINGS]
)
def test_train_stepping_by_hand_and_vmap_over_seeds_agree(name, tmp_path):
    algorithm, state = check_train_is_stepping_by_hand(name, None, tmp_path)
    states = jax.jit(jax.vmap(algorithm.run))(jax.vmap(jax.random.key)(jnp.array([2, 3])))
    other, same = (jax.tree.map(lambda x, i=i: x[i], states) for i in (0, 1))
    assert (same.steps, same.frames) == (state.steps, state.frames)
    found, wanted, others = (algorithm.current_policy(x)[0] for x in (same, state, other))
    np.testing.assert_allclose(found, wanted, atol=0.01)
    assert not np.allclose(others, wanted, atol=0.01)


@pytest.mark.parametrize(
    "name", [x if x in ("saerl", "ncs") else pytest.param(x, marks=slow) for x in SETTINGS]
)
def test_the_same_calls_work_on_envpool_but_not_under_jit(name, tmp_path):
    env = "envpool:CartPole-v1" if name == "dqn" else "envpool:Pendulum-v1"
    algorithm, state = check_train_is_stepping_by_hand(name, env, tmp_path)
    assert algorithm.run(jax.random.key(3)).frames == state.frames
    with pytest.raises(js.InputError, match="runs outside JAX"):
        jax.jit(algorithm.step)(state)


@pytest.mark.parametrize(
    ("name", "rate"), [("sac", "learning_rate"), ("ppo", "learning_rate"), ("ncs", "step_size")]
)
def test_a_sweep_of_rates_is_traced_once_and_gives_each_rate_its_own_run(name, rate):
    env, traces = js.make_env("Pendulum-v1", max_episode_frames=10), []

    def weights(value):
        traces.append(value)
        algorithm = made(name, env, **{rate: value})[0]
        return algorithm.current_policy(algorithm.run(KEYS[0]))[0]

    swept = jax.jit(jax.vmap(weights))(jnp.array([1e-3, 0.03]))
    assert len(traces) == 1 and not np.allclose(*swept, atol=0.01)
    np.testing.assert_allclose(swept[1], weights(0.03), atol=0.01)


SHARDED = """
import jax, numpy as np, jaxsaerl as js
from jax.sharding import Mesh, PartitionSpec as P

for factory in (js.algorithms.dqn, js.algorithms.ncs):
    algorithm = factory("CartPole-v1", frames=400, hidden=[4], max_episode_frames=20)
    run = jax.vmap(lambda key: algorithm.evaluate(algorithm.run(key), key, episodes=3))
    keys, mesh = jax.random.split(jax.random.key(0), 4), Mesh(np.array(jax.devices()), "seeds")
    spec = P("seeds")
    spread = jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    returns = jax.jit(spread)(keys)
    assert len(returns.sharding.device_set) == 2
    np.testing.assert_allclose(returns, jax.jit(run)(keys))
"""


@slow
def test_shard_map_spreads_seeds_over_two_devices():
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", SHARDED], env=variables, check=True)


@pytest.mark.parametrize(("name", "more"), [("maml", {}), ("esnps", {"depth": 1})])
def test_meta_training_steps_under_jit_as_in_a_run(name, more, tmp_path):
    settings = META | more | {"cg_iterations": 2}
    algorithm = getattr(js.algorithms, name)("navigation", **settings)
    state, row = jax.jit(algorithm.step)(algorithm.init(jax.random.key(0)))
    js.meta_train(name, "navigation", **settings | {"iterations": 1}, out=tmp_path)
    (line,) = metrics(tmp_path)
    assert (state.frames, row["kl"]) == (line["frames"], pytest.approx(line["kl"], rel=0.05))
    returns = algorithm.evaluate(state, jax.random.key(0), episodes=2)
    assert returns.mean() == pytest.approx(line["test_return"], rel=0.05)
    assert algorithm.act(state, jnp.zeros(2)).shape == (2,)


def test_goal_search_runs_under_jit_and_acts_on_a_goals_code():
    algorithm = js.algorithms.goal_search("navigation", frames=800, hidden=[4], **CRITIC)
    state = jax.jit(algorithm.run)(KEYS[0])
    left, right = (algorithm.act(state, jnp.array([0, 0, x, 0])) for x in (-1, 1))
    assert state.frames == 800 and not np.allclose(left, right)


class Linen(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.actions)(jnp.sin(nn.Dense(16)(x)))


class Nnx(nnx.Module):
    def __init__(self, inputs, actions, rngs):
        self.layers = nnx.List(
            [nnx.Linear(inputs, 16, rngs=rngs), nnx.Linear(16, actions, rngs=rngs)]
        )

    def __call__(self, x):
        return self.layers[1](jnp.sin(self.layers[0](x)))


@pytest.mark.parametrize(
    ("name", "network", "frames"),
    [
        ("saerl", Linen(2), 12_000),
        ("dqn", Nnx(4, 2, nnx.Rngs(0)), 12_000),
        ("ppo", partial(Nnx, 4, 2), 20_000),
    ],
    ids=["saerl", "dqn", "ppo"],
)
def test_your_own_network_and_optimiser_learn_and_resume(name, network, frames, tmp_path):
    parts = {"network": network, "optimizer": optax.adamw(3e-3)}
    settings = {"env": "CartPole-v1", "frames": frames, "max_episode_frames": 100, **parts}
    js.train(name, **settings, max_seconds=1e-6, out=tmp_path)
    assert js.resume(tmp_path, **parts)["test_return"] > 80  # Random play has about 22.
    policy = js.load_policy(tmp_path, network=network)
    assert [policy(np.array([0, 0, 1, 1]) * lean) for lean in (-0.15, 0.15)] == [0, 1]


@pytest.mark.parametrize("name", ["sac", "a3c", "pe-saerl"])
def test_your_own_optimiser_takes_every_step(name):
    plain = {"surrogate": "none", "population": 4} if name == "pe-saerl" else SETTINGS[name]
    factory = partial(getattr(js.algorithms, name.replace("-", "_")), "Pendulum-v1", **plain)
    moved = []
    for rate in (0.0, 0.1):
        algorithm = factory(frames=200, network=Linen(1), optimizer=optax.sgd(rate))
        first, last = algorithm.init(KEYS[0]), algorithm.run(KEYS[0])
        moved.append(not np.allclose(*(algorithm.current_policy(x)[0] for x in (first, last))))
    assert moved == [False, True]


@pytest.mark.parametrize("name", SETTINGS)
def test_init_and_step_trace_as_one_function(name):
    algorithm = made(name)[0]
    state, metrics = jax.eval_shape(lambda key: algorithm.step(algorithm.init(key)), KEYS[0])
    assert state.frames.shape == metrics["frames"].shape == ()


def test_one_seed_of_a_sweep_gives_its_flax_weights_and_a_file(tmp_path):
    algorithm = js.algorithms.dqn("CartPole-v1", frames=100, network=Linen(2))
    states = jax.jit(jax.vmap(algorithm.init))(KEYS)
    with pytest.raises(js.InputError, match="several seeds"):
        algorithm.params(states)
    state = jax.tree.map(lambda x: x[1], states)
    algorithm.save(state, tmp_path / "new" / "one.npz")
    seen = np.random.default_rng(0).normal(size=(20, 4))
    wanted = Linen(2).apply(algorithm.params(state), seen).argmax(axis=1)
    policy = js.load_policy(tmp_path / "new" / "one.npz", network=Linen(2))
    assert policy.batch(seen).tolist() == wanted.tolist() and len(set(wanted.tolist())) == 2


@pytest.mark.parametrize(
    ("name", "settings", "seen"),
    [("maml", META, [0.1, 0.2]), ("goal_search", {"frames": 99, **CRITIC}, [0.1, 0.2, 1, -1])],
)
def test_a_meta_algorithms_file_acts_as_it_does(name, settings, seen, tmp_path):
    algorithm = getattr(js.algorithms, name)("navigation", **settings)
    algorithm.save(state := algorithm.init(KEYS[0]), tmp_path / "one.npz")
    action = js.load_policy(tmp_path / "one.npz")(np.array(seen))
    assert action.any() and np.allclose(action, algorithm.act(state, np.array(seen)), atol=1e-6)


def test_act_takes_a_mask_and_carries_a_memory():
    algorithm = js.algorithms.ncs(partial(Doors, 3), frames=1, history=2, workers=1)
    state = algorithm.init(KEYS[0])
    first, memory = algorithm.act(state, [0.5, 0.25], action_mask=[0, 0, 1])
    second, memory = algorithm.act(state, [1, 0], action_mask=[1, 0, 0], memory=memory)
    assert (first, second) == (3, 1)  # Its actions count from 1.
    assert memory[0].tolist() == [[0.5, 0.25, 0, 0, 1, 1, 0, 1, 0, 0]]
    algorithm.close()


@dataclass(frozen=True, kw_only=True)
class ClimberConfig(js.Config):
    noise: float = 0.3


class Climber(js.Algorithm):
    Config = ClimberConfig

    def start(self, inputs):
        return self.policy.initial(inputs.key(), 0)

    def update(self, vector, inputs):
        noise = jax.random.normal(inputs.key(), (8, len(vector))).at[0].set(0)
        members = vector + self.config.noise * noise
        returns, frames = self.play(inputs, members, self.policy.blank_context(), episodes=2)
        return members[returns.mean(axis=1).argmax()], {"frames": frames}

    def policy_of(self, vector):
        return vector, self.policy.blank_context()


@pytest.mark.parametrize("env", ["CartPole-v1", "envpool:CartPole-v1"])
def test_train_runs_and_resumes_your_own_subclass(env, tmp_path):
    settings = {"env": env, "frames": 20_000, "max_episode_frames": 100, "noise": 0.5}
    run = js.train(Climber, **settings, hidden=[], out=tmp_path / "whole")
    assert js.evaluate(tmp_path / "whole")["mean"] == run["test_return"] > 80
    js.train(Climber, **settings, hidden=[], max_seconds=1e-6, out=tmp_path / "parts")
    with pytest.raises(js.InputError, match="your own code, which a run never loads"):
        js.resume(tmp_path / "parts")
    js.resume(tmp_path / "parts", algorithm=Climber)
    assert results(tmp_path / "parts") == results(tmp_path / "whole")


def test_a_policy_is_tested_again_only_once_it_has_changed(tmp_path):
    settings = {"env": "CartPole-v1", "frames": 20_000, "max_episode_frames": 100, "hidden": []}
    algorithm, expected = Climber(**settings), []
    state = algorithm.init(jax.random.key(0))
    while state.frames < 20_000:
        state = algorithm.step(state)[0]
        returns = algorithm.evaluate(state, jax.random.key(0))
        expected.append((state.inner.tobytes(), float(returns.mean())))
    with mock.patch.object(Climber, "_tested", autospec=True, side_effect=Climber._tested) as play:
        js.train(Climber, **settings, test_every=1, out=tmp_path)
    assert [x["test_return"] for x in metrics(tmp_path)] == pytest.approx([x for _, x in expected])
    assert 1 < play.call_count == len(dict(expected)) < len(expected)


def test_a_report_plays_its_baselines_without_the_runs_own_network(tmp_path):
    js.train("ncs", env="CartPole-v1", frames=1, network=nn.Dense(2), out=tmp_path)
    controllers = {"left": lambda seen: 0, "with the pole": lambda seen: int(seen[3] > 0)}
    js.report(tmp_path, floors=True, controllers=controllers)
    (table,) = tmp_path.glob("report/tables/scores-*.csv")
    means = {x["Method"]: float(x["Mean"]) for x in csv.DictReader(table.read_text().splitlines())}
    assert means["left"] <= means["Best constant action"] < means["Random play"] < 100
    assert means["with the pole"] > 100


def tallies(first, frames=3, metric=0):
    class Tally(Climber):
        def start(self, inputs):
            return {
                "matrix": {"sum": first},
                "key": jax.random.key(0, impl="rbg"),
                "drawn": jax.random.uniform(inputs.key()),
            }

        def update(self, inner, inputs):
            total, again = (
                inner["matrix"]["sum"] + 0.5,
                jax.random.uniform(inputs.key()) == inner["drawn"],
            )
            return inner | {"matrix": {"sum": total}}, {
                "frames": 1,
                "sum": jnp.float32(total),
                "again": again,
                "more": metric,
            }

        def policy_of(self, inner):
            return jnp.zeros(self.policy.size), self.policy.blank_context()

    return Tally("CartPole-v1", frames=frames)


def test_any_state_of_your_own_is_saved_whole_and_its_start_has_keys_of_its_own(tmp_path):
    kind = type(tallies(jnp.zeros((), jnp.bfloat16)))
    js.train(kind, env="CartPole-v1", frames=2, test_episodes=1, out=tmp_path)
    js.resume(tmp_path, frames=4, algorithm=kind)
    assert [(x["sum"], x["again"]) for x in metrics(tmp_path)] == [
        (n / 2, False) for n in (1, 2, 3, 4)
    ]


def test_resuming_with_another_optimiser_is_refused_rather_than_lose_its_state(tmp_path):
    settings = SHORT | SETTINGS["a3c"] | {"env": "CartPole-v1", "test_episodes": 1}
    js.train("a3c", **settings, optimizer=optax.adam(1e-3), out=tmp_path)
    with pytest.raises(js.InputError, match="parts of your own as they were"):
        js.resume(tmp_path, frames=4096, optimizer=optax.sgd(0.1))


def test_an_nnx_module_that_takes_rngs_is_drawn_anew_for_each_seed():
    algorithm = js.algorithms.dqn("CartPole-v1", frames=1, network=partial(Nnx, 4, 2))
    first, second, again = (algorithm.current_policy(algorithm.init(KEYS[i]))[0] for i in (0, 1, 0))
    assert np.array_equal(first, again) and not np.allclose(first, second)


def test_a_run_whose_weights_are_nan_ends_and_spoils_no_other():
    def frames(size):
        return made("ces", step_size=size)[0].run(KEYS[0]).frames

    sound, broken = jax.jit(jax.vmap(frames))(jnp.array([0.1, np.nan]))
    assert broken < SHORT["frames"] <= sound


def test_a_step_on_a_pool_depends_on_its_state_alone():
    algorithm = made("a3c", "envpool:Pendulum-v1", max_episode_frames=200)[0]
    first = algorithm.init(KEYS[0])
    second = algorithm.step(first)[0]
    wanted = algorithm.step(second)[0].inner.envs.observations
    weights = jax.tree.map(lambda x: 2 * x, first.inner.weights)
    algorithm.step(first._replace(inner=first.inner._replace(weights=weights)))
    np.testing.assert_array_equal(algorithm.step(second)[0].inner.envs.observations, wanted)
    assert algorithm.act(second, (1.0, 0.0, 0.0)) == algorithm.act(second, [1.0, 0.0, 0.0])


def test_an_interrupted_generation_on_a_pool_can_be_taken_again():
    algorithm = made("ces", "envpool:Pendulum-v1")[0]
    state = algorithm.init(KEYS[0])
    wanted = algorithm.step(state)[1]["returns"]
    interrupted = mock.patch("jaxsaerl.rollout.shards.Shards.play", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        algorithm.step(state)
    np.testing.assert_array_equal(algorithm.step(state)[1]["returns"], wanted)


class Count(NamedTuple):
    key: jax.Array
    frames: jax.Array
    total: jax.Array


def counter(env, frames, stride=1):
    """An algorithm of plain functions, which adds up first observations."""

    def step(state):
        key, own = jax.random.split(state.key)
        seen, _ = env.reset(own)
        return Count(key, state.frames + stride, state.total + seen[0]), {"seen": seen[0]}

    return SimpleNamespace(
        init=lambda key: Count(key, jnp.int32(0), jnp.zeros(())),
        step=step,
        evaluate=lambda state, key, episodes: jnp.full(episodes, state.total),
    )


def test_train_runs_and_resumes_your_own_functions(tmp_path):
    js.train(counter, env="CartPole-v1", frames=6, stride=2, seed=5, out=tmp_path)
    run = js.resume(tmp_path, frames=10, algorithm=counter)
    functions = counter(js.make_env("CartPole-v1"), 10, stride=2)
    state, rows = by_hand(functions, 5, 10)
    assert (run["steps"], run["test_return"]) == (5, pytest.approx(state.total))
    assert [x["seen"] for x in metrics(tmp_path)] == pytest.approx([float(x["seen"]) for x in rows])
    with pytest.raises(js.InputError, match="only its checkpoints"):
        js.load_policy(tmp_path)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: made("ces")[0].init(0), "give one random key"),
        (lambda: made("ces")[0].init(KEYS), "For several, use `vmap`"),
        (lambda: made("ppo", "CartPole-v1", sample_actions=True)[0].act(None, [0] * 4), "step="),
        (lambda: jax.jit(tallies(0).run)(KEYS[0]), "starts as an int"),
        (lambda: tallies(0.0, metric={"a": 1}).run(KEYS[0]), "must be numbers or arrays"),
        (
            lambda: js.train(
                lambda env, **_: counter(env, 1), env="CartPole-v1", frames=1, iterations=3
            ),
            "another name",
        ),
        (lambda: made("sac", seed=1), "--seed is for a run in a folder"),
        (lambda: made("sac", optimizer=optax.sgd(1), learning_rate=1), "reads --learning-rate"),
        (lambda: made("sac", optimizer="adam"), "must be an Optax transformation"),
        (lambda: made("pe-saerl", search="snes", optimizer=optax.sgd(1)), "update of its own"),
        (lambda: jax.jit(lambda n: made("sac", batch_size=n))(8), "batch_size must be static"),
        (lambda: made("ces", frames="3B")[0].run(KEYS[0]), "Use `step` or `train`"),
        (lambda: js.make_env("CartPole-v1", frames=1), "unknown setting 'frames'"),
        (
            lambda: js.algorithms.saerl("CartPole-v1", frames=1, network=nn.Dense(2, False)),
            "must end in a dense layer",
        ),
        (lambda: js.algorithms.dqn(gymnasium.make, frames=1), "could not be made"),
    ],
)
def test_what_cannot_work_is_refused(call, cause):
    with pytest.raises(js.InputError, match=cause):
        call()
