"""The replay buffer, the critic and the learned embeddings, on steps with known answers."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from toys import compiled_walk, spaces

from jaxsaerl.algorithms.assembly import kept_steps
from jaxsaerl.envs.base import Box, Discrete
from jaxsaerl.learner.critic import Critic
from jaxsaerl.learner.experience import Experience, RewardStatistics
from jaxsaerl.learner.replay import Replay
from jaxsaerl.policies.baselines import ConstantActor
from jaxsaerl.policies.policy import Policy
from jaxsaerl.rollout import make_collector
from jaxsaerl.rollout.base import Request, Steps, Transition
from jaxsaerl.search.critic import CriticSurrogate
from jaxsaerl.search.embeddings import Autoencoder, Behaviour
from jaxsaerl.search.surrogates import Played, Spoiled
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.learner import CriticNetworkSettings, CriticSettings
from jaxsaerl.surrogate import History

KEY, HORIZON = jax.random.key(0), 6
LINEAR = PolicySettings(hidden=(), normalise_observations=False)


def counting(lengths, terminal, first=0):
    """Episode e sees 10 (first + e) + t at step t, and earns that. Padding holds -1."""
    lengths, t = np.array(lengths)[:, None, None], np.arange(HORIZON + 1)
    seen = np.where(t <= lengths, 10 * (first + np.arange(len(lengths)))[:, None, None] + t, -1)
    live, last = t[:-1] < lengths, t[:-1] + 1 == lengths
    ends = np.array(terminal)[:, None, None]
    rewards = np.float32(seen[..., :-1])
    return Transition(
        np.float32(seen[..., None]),
        np.int32(seen[..., :-1] % 2),
        rewards,
        last & ends,
        last & ~ends,
        live,
    )


RING = Replay(spaces((1,), Discrete(2)), capacity=16)
add, sample = (
    jax.jit(RING.add_episodes),
    jax.jit(lambda store: RING.sample(KEY, store, 400, 3, 0.5)),
)
EPISODE = st.tuples(st.integers(1, HORIZON), st.booleans(), st.booleans())


@given(st.lists(st.lists(EPISODE, min_size=3, max_size=3), min_size=1, max_size=4))
def test_a_batch_holds_the_latest_sound_steps_with_their_n_step_returns(generations):
    store, rows = RING.init(), []
    for number, episodes in enumerate(generations):
        lengths, terminal, finite = zip(*episodes, strict=True)
        store = add(store, counting(lengths, terminal, 3 * number), np.array(finite))
        for e, (length, ends, kept) in enumerate(episodes, 3 * number):
            for t in range(kept * (length + 1)):
                seen, n = 10 * e + t, min(3, length - t)
                reward = sum((seen + k) / 2**k for k in range(n))
                discount = 0 if ends and t + n == length else 0.5**n
                rows.append((seen, seen % 2, reward, discount, seen + n) if n else None)
    batch = jax.device_get(sample(store))
    found = np.column_stack(batch[:5])[batch.usable]
    assert set(map(tuple, found)) == set(rows[-16:]) - {None}


def test_screens_are_kept_as_single_bytes_and_stacked_again():
    replay = Replay(spaces((4, 2, 2), Discrete(2), screen=True), capacity=12)
    steps = counting([6, 6], [True, True])
    frames = np.broadcast_to(np.uint8(steps.observations[..., None]), (2, 1, 7, 2, 2))
    store = jax.jit(replay.add_episodes)(
        replay.init(), steps._replace(observations=frames), np.ones(2, bool)
    )
    assert (store.rows.observations.dtype, store.rows.observations.size) == (np.uint8, 12 * 4)
    stacks = np.unique(replay.observations(KEY, store, 200)[:, :, 0, 0], axis=0)
    second = [[10 + max(t - back, 0) for back in (3, 2, 1, 0)] for t in range(7)]
    assert stacks.tolist() == [[3, 4, 5, 6], *second]


LANES = Replay(spaces((1,), Discrete(2)), capacity=25, lanes=2)
add_steps, sample_lanes = (
    jax.jit(LANES.add_steps),
    jax.jit(lambda x: LANES.sample(KEY, x, 999, 3, 0.5)),
)
END = st.sampled_from(["", "", "", "terminated", "truncated", "life", "blown"])


@given(st.lists(st.tuples(*[END] * 6), min_size=1, max_size=7))
def test_lanes_hold_each_environments_latest_steps_with_their_n_step_returns(rounds):
    ends, store = np.reshape(rounds, (-1, 2)), LANES.init()
    seen = np.float32(2 * np.arange(len(ends))[:, None] + [0, 1000])
    restarts = np.isin(ends, ["terminated", "truncated", "blown"])
    following, ages = seen + 2 - restarts, np.zeros(ends.shape, np.int32)
    for t in range(1, len(ends)):
        ages[t] = (ages[t - 1] + 1) * ~restarts[t - 1]
    final = np.isin(ends, ["terminated", "life", "blown"])
    steps = Transition(seen[..., None], ages % 2, seen, final, ends == "truncated", ends != "blown")
    played = Steps(steps, following[..., None], ages, None, None)
    for first in range(0, len(ends), 3):
        store = add_steps(store, jax.tree.map(lambda x, t=first: x[t : t + 3], played))
    expected = set()
    for t, lane in np.argwhere(ends != "blown"):
        if (1 + (ages[t + 1 :, lane] == 0)).sum() + 2 <= 12:  # Its row is not yet overwritten.
            last = t
            while last < min(t + 2, len(ends) - 1) and not ends[last, lane]:
                if ends[last + 1, lane] == "blown":
                    break
                last += 1
            reward = sum(seen[k, lane] / 2 ** (k - t) for k in range(t, last + 1))
            discount = 0 if final[last, lane] else 0.5 ** (last + 1 - t)
            expected.add(
                (seen[t, lane], ages[t, lane] % 2, reward, discount, following[last, lane])
            )
    batch = jax.device_get(sample_lanes(store))
    assert set(map(tuple, np.column_stack(batch[:5])[batch.usable])) == expected


@pytest.mark.parametrize(("n_step", "falls", "reach"), [(0, False, 1), (0, True, 3), (2, False, 2)])
def test_an_n_step_of_0_is_one_until_an_episode_terminates(n_step, falls, reach):
    store = add(RING.init(), counting([6], [falls]), np.ones(1, bool))
    experience = Experience(store, 6.0, RewardStatistics.empty(), None)
    batch = experience.sample(KEY, RING, 99, CriticSettings(n_step=n_step))
    assert (batch.next_observations - batch.observations).max() == reach


def test_steps_beyond_the_kept_ones_are_played_but_not_stored():
    env = replace(
        compiled_walk(max_steps=5000), step=lambda _, x, a: (x + 1, x + 1, a[0], False, {})
    )
    request = Request(actor=ConstantActor(env), transitions=True, kept_steps=kept_steps(env))
    played = make_collector(env, 0).episodes(request, jnp.ones((1, 1)), None, 0)
    replay = Replay(env, capacity=8192)
    store = jax.jit(replay.add_episodes)(replay.init(), played.transitions, np.ones(1, bool))
    assert (played.returns.item(), store.filled.item()) == (5000, 4096 + 1)
    batch = replay.sample(KEY, store, 50_000, 1, 0.5)
    # The last stored step bootstraps, as after a time limit.
    assert batch.next_observations.max() == 4096 and (batch.discounts[batch.usable] == 0.5).all()


@pytest.mark.parametrize(
    ("envs", "before", "after", "updates"),
    [
        (6, 0, 20_000, 2 * 20_000 / 2),
        (6, 59_000, 60_000, 2 * 1000 / 4),
        (6, 9_999_000, 10_000_000, 2 * 1000 * 0.02),
        # However many environments there are, 32 episodes' steps earn updates.
        (4096, 10**7, 10**7 + 4096 * 1000, 2 * 32 * 1000 * 0.02),
        (65536, 10**7, 10**7 + 65536 * 1000, 2 * 32 * 1000 * 0.02),
    ],
)
def test_updates_fall_with_the_steps_so_far_and_are_bounded(envs, before, after, updates):
    critic = CriticSurrogate(
        None, None, CriticSettings(critic_updates=2, envs_a_batch=32), 1, 0, envs
    )
    assert critic.updates_due(before, after) == pytest.approx(updates)


def one_step_episodes(actions, rewards, terminal):
    """From the state [1] back to it."""
    flags = np.ones((len(rewards), 1, 1), bool)
    seen = np.ones((len(rewards), 1, 2, 1), np.float32)
    steps = Transition(
        seen,
        actions[:, None, None],
        rewards[:, None, None],
        flags & terminal,
        flags & ~terminal,
        flags,
    )
    return Played(None, rewards, np.zeros(len(rewards), int), steps)


def fitted(space, settings, updates, twins=False):
    policy = Policy(LINEAR, spaces((1,), space))
    settings, shape = (
        replace(settings, batch_size=64, envs_a_batch=32, target_rate=0.02),
        CriticNetworkSettings(critic_hidden=(64, 64), critic_norm="layer", twin_critics=twins),
    )
    critic = CriticSurrogate(policy, Critic.beside(policy, settings, shape), settings, 4, 0.2)

    @jax.jit
    def fit(played):
        played = played._replace(context=policy.blank_context())
        state = critic.observe(critic.init(KEY, policy.size), played)
        target = jnp.zeros(policy.size)
        return jax.lax.fori_loop(
            0,
            updates,
            lambda i, state: state._replace(
                critic=critic.fit(jax.random.fold_in(KEY, i), state, target)
            ),
            state,
        )

    return critic, fit


def test_values_bootstrap_after_a_time_limit_but_not_after_a_termination():
    critic, fit = fitted(Discrete(2), CriticSettings(discount=0.5, replay_size=1024), 1500)
    actions, rewards = np.int32([0, 1] * 8), np.float32([1, 7] * 8)
    always = jnp.array([[1.0, 0, 0, 0], [0, 1, 0, 0]])  # Biases come first.
    # The rewards' root mean square is 5, so a value of 1 is a score of 0.02.
    for terminal, values in ((True, [1, 7]), (False, [1 + 7, 7 + 7])):
        state = fit(one_step_episodes(actions, rewards, np.array(terminal)))
        np.testing.assert_allclose(50 * critic.score(state, always), values, atol=0.3)
    toward_second = critic.gradient(KEY, state, jnp.zeros(4))
    assert toward_second[1] > 0 > toward_second[0]
    flipped, noise = (
        Spoiled(critic, flip).gradient(KEY, state, jnp.zeros(4)) for flip in (True, False)
    )
    assert flipped[0] > 0 > flipped[1]
    # Noise ignores what was learnt, where the true gradient does not.
    unfitted = critic.init(KEY, 4)
    np.testing.assert_array_equal(
        noise, Spoiled(critic, False).gradient(KEY, unfitted, jnp.zeros(4))
    )
    assert noise.all() and not np.allclose(
        toward_second, critic.gradient(KEY, unfitted, jnp.zeros(4))
    )


def test_a_continuous_critic_finds_the_best_action_and_ignores_failed_members():
    settings = CriticSettings(replay_size=1024)
    critic, fit = fitted(Box((0.0,), (4.0,)), settings, 1000, twins=True)
    actions = np.linspace(0, 4, 200, dtype=np.float32)
    rewards = -((actions - 3) ** 2)
    rewards[::10] = np.nan
    state = fit(one_step_episodes(actions[:, None], rewards, np.array(True)))
    tried = np.linspace(0.1, 3.9, 39)
    vectors = jnp.stack([np.arctanh(tried / 2 - 1), 0 * tried], axis=1)
    assert tried[critic.score(state, vectors).argmax()] == pytest.approx(3, abs=0.25)
    assert (
        critic.gradient(KEY, state, vectors[10])[0]
        > 0
        > critic.gradient(KEY, state, vectors[-1])[0]
    )


def test_behaviour_is_read_on_states_that_sound_members_visited():
    policy = Policy(LINEAR, spaces((1,), Discrete(2)))
    behaviour, steps = Behaviour(policy.env, policy, probes=50), counting([2, 6, 1], [True] * 3)
    played = Played(
        None, jnp.array([1, np.nan, 1]), None, jax.device_put(steps), policy.blank_context()
    )
    state = behaviour.refresh(KEY, behaviour.init(KEY, policy.size), None, played)
    assert np.unique(state.observations).tolist() == [0, 1, 20]
    code = behaviour.encode(state, jnp.array([[0.1, 0, 0, 0.02]])).reshape(50, 2)
    logits = np.array([0.1, 0]) + np.asarray(state.observations) * [0, 0.02]
    np.testing.assert_allclose(code, softmax(8 * logits, axis=1), atol=1e-5)


def test_the_autoencoder_learns_the_plane_in_which_policies_differ():
    random, coder = np.random.default_rng(0), Autoencoder(size=50, code_size=4)
    vectors = np.float32(9 + 0.01 * random.normal(size=(80, 2)) @ random.normal(size=(2, 50)))
    history = History(jnp.array(vectors[:60]), jnp.zeros(60), None)
    state, refresh = coder.init(KEY, coder.size), jax.jit(coder.refresh)
    for number in range(8):
        state = refresh(jax.random.key(number), state, history, None)
    assert coder.error(state, vectors[60:]) < 0.1
    assert coder.encode(state, vectors).shape == (80, 4)
