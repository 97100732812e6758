"""Populations on the real simulators, against each policy played alone in a plain loop."""

import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial

import envpool
import gymnax
import jax
import numpy as np
import pytest

import jaxsaerl
from jaxsaerl.envs.base import Discrete
from jaxsaerl.envs.compiled import quietly
from jaxsaerl.envs.load import load
from jaxsaerl.policies.baselines import ConstantActor, RandomActor
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.rollout import make_collector, reference_batch
from jaxsaerl.rollout.base import Request, Stream, episode_seeds, stream_key
from jaxsaerl.settings.catalogue import ENVIRONMENTS
from jaxsaerl.settings.environment import EnvSettings, PolicySettings

SEED, REQUEST = 3, Request(actor=None, members=2, episodes=2)
slow = pytest.mark.slow


def seeds_of(round_):
    return episode_seeds(SEED, REQUEST.stream, round_, REQUEST.episodes)


def population(name, **protocol):
    env = load(EnvSettings(env=name, **protocol))
    policy = Policy(PolicySettings(normalise_observations=False), env)
    context = Context(
        None, reference_batch(replace(env, max_steps=40), 0, 32)[0] if env.screen else None
    )
    keys = jax.random.split(jax.random.key(1), REQUEST.members)
    return env, policy, context, np.stack([policy.initial(key, 5 * env.screen) for key in keys])


def play(env, policy, context, vectors, round_, **more):
    request = replace(REQUEST, actor=policy, **more)
    with closing(make_collector(env, SEED)) as collector:
        return jax.device_get(collector.episodes(request, vectors, context, round_))


def plain_actor(env, policy, context, vector):
    """The Flax module itself: nothing folded, batched or rearranged."""
    variables, apply = policy.variables(vector, context), jax.jit(policy.network.apply)

    def act(observation):
        outputs = np.asarray(apply(variables, np.asarray(observation, env.observation_dtype)[None]))
        return outputs[0].argmax() if isinstance(env.actions, Discrete) else np.tanh(outputs[0])

    return act


def alone_in_envpool(task, act, seed, resets, **options):
    game = envpool.make_gymnasium(task, num_envs=1, seed=[int(seed)], **options)
    for _ in range(resets):
        observations = game.reset()[0]
    total, steps, ended = 0.0, 0, False
    while not ended:
        observations, reward, terminated, truncated, _ = game.step(np.array([act(observations[0])]))
        total, steps, ended = total + reward[0], steps + 1, terminated[0] or truncated[0]
    return total, steps


@pytest.mark.parametrize(
    ("game", "steps", "sticky"),
    [
        ("Alien", 900, 0),
        pytest.param("BeamRider", 900, 0, marks=slow),
        pytest.param("Bowling", 600, 0, marks=slow),
        pytest.param("DoubleDunk", 600, 0, marks=slow),
        pytest.param("Freeway", 600, 0, marks=slow),
        pytest.param("Seaquest", 700, 0.25, marks=slow),
    ],
)
def test_atari_members_score_as_they_do_alone(game, steps, sticky):
    parts = population(f"atari:{game}", max_episode_frames=4 * steps, sticky_actions=sticky)
    played = play(*parts, round_=1)
    # Round 1 is the second reset of round 0's games. With sticky actions it has new games.
    seeds, resets = (seeds_of(1), (2, 3)) if sticky else (seeds_of(0), (2, 2))
    options = {"max_episode_steps": steps, "repeat_action_probability": sticky}
    actors = [plain_actor(*parts[:3], vector) for vector in parts[3]]
    alone = [
        [
            alone_in_envpool(f"{game}-v5", act, *x, **options)
            for x in zip(seeds, resets, strict=True)
        ]
        for act in actors
    ]
    np.testing.assert_array_equal(np.stack([played.returns, played.steps], axis=-1), alone)
    assert played.returns.any()
    assert game != "Alien" or len(np.unique(played.steps)) > 2


@pytest.mark.parametrize("game", ["IceHockey", "Hangman", "Seaquest"])
def test_an_atari_round_does_not_depend_on_what_was_played_before(game):
    env = load(EnvSettings(env=f"atari:{game}", max_episode_frames=400))
    request, keys = (
        replace(REQUEST, actor=RandomActor(env), members=1, transitions=True),
        jax.random.key(0)[None],
    )

    def last_seen(*rounds):
        with closing(make_collector(env, SEED)) as collector:
            return [collector.episodes(request, keys, None, round_) for round_ in rounds][
                -1
            ].transitions[0]

    assert np.array_equal(last_seen(0, 1), last_seen(1))


@pytest.mark.parametrize(("stream", "sticky"), [(Stream.TEST, 0), (Stream.TRAIN, 1e-9)])
def test_a_new_atari_pools_episodes_start_as_one_emulators_do_in_turn(stream, sticky):
    """Without no-ops, only the count of resets tells Assault's games apart."""
    name, steps, count = "atari:Assault(noop_max=1)", 400, 4
    env = load(EnvSettings(env=name, max_episode_frames=4 * steps, sticky_actions=sticky))
    request = Request(actor=ConstantActor(env), stream=stream, episodes=count, transitions=True)
    with closing(make_collector(env, SEED)) as collector:
        played = collector.episodes(request, np.zeros(1, np.int32), None, 0)
    game, expected = envpool.make_gymnasium("Assault-v5", num_envs=1, noop_max=1), []
    for length in played.steps[0]:
        game.reset()
        expected.append([game.step(np.zeros(1, int))[0][0] for _ in range(length)][-1])
    seen = [x[length] for x, length in zip(played.transitions[0][0], played.steps[0], strict=True)]
    np.testing.assert_array_equal(seen, expected)
    assert len(np.unique(expected, axis=0)) > 1


def test_baselines_and_controllers_play_atari(tmp_path):
    small = {"network": "patch-cnn", "hidden": 8, "test_episodes": 2, "validation_episodes": 0}
    jaxsaerl.train(
        "ncs", env="atari:Freeway", frames=1, max_episode_frames=800, out=tmp_path, **small
    )
    upward = jaxsaerl.evaluate(tmp_path, episodes=2, controller=lambda _: 1)["returns"]
    assert jaxsaerl.report(tmp_path, floors=True)["warnings"] == []
    held = json.loads((tmp_path / "floors.json").read_bytes())["constant"]
    assert [x["returns"] for x in held if x["action"] == 1] == [upward]
    assert min(upward) > 0


def test_mujoco_members_score_as_they_do_alone():
    parts = population("mujoco:Hopper-v4")
    played = play(*parts, round_=2)
    alone = [
        [alone_in_envpool("Hopper-v4", act, seed, 3) for seed in seeds_of(0)]
        for act in (plain_actor(*parts[:3], vector) for vector in parts[3])
    ]
    np.testing.assert_allclose(np.stack([played.returns, played.steps], axis=-1), alone, rtol=1e-3)
    assert len(np.unique(played.steps)) > 1


def check_compiled(parts, reset, step):
    """`step` returns the observation, the state, the reward and whether the episode is over."""
    played = play(*parts, round_=4)
    for member, episode in np.ndindex(played.steps.shape):
        act = plain_actor(*parts[:3], parts[3][member])
        key = jax.random.fold_in(stream_key(SEED, Stream.TRAIN, 4), episode)
        (observation, state), total, t, ended = reset(jax.random.fold_in(key, 0)), 0.0, 0, False
        while not ended:
            t += 1
            observation, state, reward, ended = step(
                jax.random.fold_in(key, t), state, act(observation)
            )
            total += float(reward)
        assert played.steps[member, episode] == t
        assert played.returns[member, episode] == pytest.approx(total, rel=1e-3)


# A balanced pole amplifies rounding, so that two compilations part ways after some 300 steps.
@pytest.mark.parametrize(
    ("name", "limit"),
    [("CartPole-v1", 100), ("Asterix-MinAtar", 1000), ("MountainCarContinuous-v0", 999)],
)
def test_gymnax_members_score_as_they_do_alone(name, limit):
    env, params = gymnax.make(name)

    @jax.jit
    def step(key, state, action):
        observation, state, reward, ended, _ = env.step_env(key, state, action, params)
        return observation, state, reward, ended | (state.time >= limit)

    parts = population(name, max_episode_frames=limit)
    check_compiled(parts, lambda key: env.reset_env(key, params), step)


@slow
def test_brax_members_score_as_they_do_alone():
    with quietly():
        from brax import envs

        env = envs.get_environment("inverted_pendulum", backend="generalized")

    @jax.jit
    def reset(key):
        state = env.reset(key)
        return state.obs, state

    @jax.jit
    def step(key, state, action):
        state = env.step(state, action)
        return state.obs, state, state.reward, state.done > 0

    check_compiled(population("brax:inverted_pendulum"), reset, step)


def test_the_catalogue_is_what_the_simulators_offer():
    offered = set(envpool.list_all_envs())
    assert {f"{game}-v5" for game in ENVIRONMENTS["atari"]} | {*ENVIRONMENTS["mujoco"]} <= offered
    assert set(ENVIRONMENTS["gymnax"]) == set(gymnax.registered_envs) - {"MNISTBandit-bsuite"}


@slow
@pytest.mark.parametrize("simulator", ["gymnax", "mujoco"])
def test_every_small_environment_plays(simulator):
    for name in ENVIRONMENTS[simulator]:
        env = load(EnvSettings(env=f"{simulator}:{name}", max_episode_frames=5))
        keys = jax.random.split(jax.random.key(0))
        played = play(env, RandomActor(env), None, keys, round_=0)
        assert np.isfinite(played.returns).all() and played.steps.min() >= 1, name


@slow
@pytest.mark.parametrize("name", ENVIRONMENTS["brax"])
def test_every_brax_environment_loads_silently_and_traces(name, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    env = load(EnvSettings(env=f"brax:{name}"))
    assert not any(capfd.readouterr()) and not list(tmp_path.iterdir())
    policy = Policy(PolicySettings(), env)
    episodes = partial(make_collector(env, SEED).episodes, replace(REQUEST, actor=policy))
    shapes = jax.eval_shape(episodes, np.zeros((2, policy.size)), policy.blank_context(), 0)
    assert shapes.returns.shape == (2, 2)


@pytest.mark.parametrize("name", ["atari:Pong", "Acrobot-v1"])
def test_sampled_actions_are_drawn_afresh_for_every_episode_and_seed(name):
    env = replace(load(EnvSettings(env=name)), max_steps=20)
    network = "patch-cnn" if env.screen else "mlp"
    policy = Policy(PolicySettings(network=network, hidden=(), sample_actions=True), env)
    request = Request(actor=policy, stream=Stream.TEST, episodes=5, transitions=True)
    taken = []
    with closing(make_collector(env, 0)) as first, closing(first.for_seed(1)) as second:
        for collector in (first, second):
            played = collector.episodes(
                request, np.zeros((1, policy.size), "f"), policy.blank_context(), 0
            )
            taken += np.asarray(played.transitions.actions[0]).tolist()
    assert len(set(map(tuple, taken))) == 10


def test_the_fused_loop_and_the_plain_one_cut_a_stalled_game_at_the_same_step():
    parts = population("atari:Alien", max_episode_frames=1600)
    fused, plain = (play(*parts, 0, stall_steps=60, transitions=keeps) for keeps in (False, True))
    assert np.array_equal(fused.steps, plain.steps) and np.array_equal(fused.returns, plain.returns)
    last_reward = ((plain.transitions.rewards != 0) * (1 + np.arange(plain.steps.max()))).max(
        axis=2
    )
    stalled = plain.steps < 400
    assert last_reward[stalled].any() and (plain.steps == last_reward + 60)[stalled].all()


PLOTS_LATER = """
import sys, jax, jaxsaerl

jaxsaerl.make_env("Pendulum-v1")
assert not {"matplotlib.pyplot", "seaborn", "pandas"} & sys.modules.keys()
import gymnax

pong, params = gymnax.make("Pong-misc")
picture = pong.render(jax.jit(pong.reset_env)(jax.random.key(0), params)[1], params)
import matplotlib.pyplot, seaborn

assert matplotlib.pyplot.get_fignums() and seaborn.__version__
"""


@pytest.mark.slow
def test_gymnax_starts_without_its_plotting_and_can_still_plot():
    subprocess.run([sys.executable, "-c", PLOTS_LATER], check=True)
