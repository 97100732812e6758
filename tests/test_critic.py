"""The replay store, the critic and the learned embeddings, on steps with known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jaxsaerl.settings.evolution import CriticSettings
from scipy.special import softmax
from toys import spaces

from jaxsaerl.embedding.autoencoder import Autoencoder
from jaxsaerl.embedding.behaviour import Behaviour
from jaxsaerl.envs.base import Box, Discrete
from jaxsaerl.learner.replay import Replay
from jaxsaerl.policies.policy import Policy
from jaxsaerl.rollout.base import Transition
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.surrogate.base import History, Played
from jaxsaerl.surrogate.controls import Spoiled
from jaxsaerl.surrogate.critic import Critic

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
add, sample = jax.jit(RING.add), jax.jit(lambda store: RING.sample(KEY, store, 400, 3, 0.5))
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
    store = jax.jit(replay.add)(
        replay.init(), steps._replace(observations=frames), np.ones(2, bool)
    )
    assert (store.rows.observations.dtype, store.rows.observations.size) == (np.uint8, 12 * 4)
    stacks = np.unique(replay.observations(KEY, store, 200)[:, :, 0, 0], axis=0)
    second = [[10 + max(t - back, 0) for back in (3, 2, 1, 0)] for t in range(7)]
    assert stacks.tolist() == [[3, 4, 5, 6], *second]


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


def fitted(space, settings, updates):
    policy = Policy(LINEAR, spaces((1,), space))
    critic = Critic(policy.env, policy, settings, probes=4)

    @jax.jit
    def fit(played):
        played = played._replace(context=policy.blank_context())
        state = critic.observe(critic.init(KEY, policy.size), played)
        guide = jnp.zeros(policy.size)
        return jax.lax.fori_loop(
            0, updates, lambda i, state: critic.fit(jax.random.fold_in(KEY, i), state, guide), state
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
    np.testing.assert_array_equal(noise, Spoiled(None, flip=False).gradient(KEY, None, jnp.ones(4)))


def test_a_continuous_critic_finds_the_best_action_and_ignores_failed_members():
    settings = CriticSettings(twin_critics=True, replay_size=1024)
    critic, fit = fitted(Box((0.0,), (4.0,)), settings, 1000)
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
