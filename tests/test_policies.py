from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import correlate
from toys import spaces

from jaxsaerl import InputError
from jaxsaerl.envs.base import Box, Discrete
from jaxsaerl.policies import cpu, folded
from jaxsaerl.policies.normaliser import Moments, merge
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.settings.environment import PolicySettings

ATARI = spaces((4, 84, 84), Discrete(18), screen=True)
MINATAR = spaces((10, 10, 4), Discrete(3))
VECTORS = spaces((3,), Box((-2.0, 0.0), (2.0, 1.0)))
KEY = jax.random.key(0)
MEAN, VARIANCE = [1.0, -2, 0], [4.0, 0.25, 0]


def observations(env, count, seed=0):
    random = np.random.default_rng(seed)
    shape = (count, *env.observation_shape)
    return random.integers(0, 256, shape, np.uint8) if env.screen else random.random(shape, "f")


def filled_context(policy, env):
    moments, reference = policy.blank_context()
    if moments:
        mean, variance = (jnp.resize(jnp.array(x), moments.mean.shape) for x in (MEAN, VARIANCE))
        moments = Moments(jnp.float32(9), mean, variance)
    states = None if reference is None else jnp.asarray(observations(env, 128, seed=1))
    return Context(moments, states)


def test_nature_cnn_has_the_papers_size():
    weights = 8 * 8 * 4 * 32 + 4 * 4 * 32 * 64 + 3 * 3 * 64 * 64 + 3136 * 512 + 512 * 18
    units = 32 + 64 + 64 + 512 + 18
    assert Policy(PolicySettings(virtual_batch_norm=False), ATARI).size == weights + units
    assert Policy(PolicySettings(), ATARI).size == weights + 2 * units


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (ATARI, ("nature-cnn", True, False)),
        (MINATAR, ("small-cnn", False, True)),
        (replace(MINATAR, binary=True), ("small-cnn", False, False)),
        (VECTORS, ("mlp", False, True)),
        (spaces((10, 5), Discrete(3)), ("mlp", False, True)),
    ],
)
def test_the_network_follows_the_environment(env, expected):
    chosen = Policy(PolicySettings(), env).settings
    assert (chosen.network, chosen.virtual_batch_norm, chosen.normalise_observations) == expected


@pytest.mark.parametrize(
    ("env", "settings", "fix"),
    [
        (VECTORS, {"network": "nature-cnn"}, "Use mlp"),
        (MINATAR, {"network": "nature-cnn"}, "Use small-cnn"),
        (ATARI, {"network": "mlp"}, "Use nature-cnn"),
        (ATARI, {"normalise_observations": True}, "neither for Atari"),
    ],
)
def test_a_network_that_does_not_fit_is_refused(env, settings, fix):
    with pytest.raises(InputError, match=fix):
        Policy(PolicySettings(**settings), env)


@pytest.mark.parametrize("norm", [True, False])
@pytest.mark.parametrize(
    ("env", "alone"), [(ATARI, True), (ATARI, False), (MINATAR, False), (VECTORS, False)]
)
def test_folded_weights_compute_the_flax_network(env, alone, norm):
    policy = Policy(PolicySettings(virtual_batch_norm=norm), env)
    policy.alone, context, raw = alone, filled_context(policy, env), observations(env, 3)
    mean, scale = (np.resize(x, raw.shape[-1]) for x in (MEAN, [2, 0.5, np.inf]))
    seen = raw if context.moments is None else (raw - mean) / scale

    @jax.jit
    def both(context):
        vector = policy.initial(KEY, 5.0 if norm else 0.1)
        fast = policy.forward(policy.prepare(vector, context), raw)
        return fast, policy.network.apply(policy.variables(vector, context), seen)

    fast, plain = both(context)
    assert_allclose(fast, plain, atol=2e-4 * np.abs(plain).max())


def test_virtual_batch_norm_standardises_the_reference_batch():
    policy = Policy(PolicySettings(virtual_batch_norm=True), replace(MINATAR, binary=True))
    context = filled_context(policy, MINATAR)
    variables = jax.jit(lambda: policy.variables(policy.initial(KEY, 5.0), context))()
    outputs = np.asarray(policy.network.apply(variables, context.reference))
    last = variables["params"]["norm2"]
    assert_allclose(outputs.mean(axis=0), last["bias"], atol=1e-3)
    assert_allclose(outputs.std(axis=0), np.abs(last["scale"]), rtol=1e-3)


@pytest.mark.parametrize(("stride", "height", "products"), [(4, 84, 5), (2, 20, 4), (1, 13, 5)])
def test_winograd_matches_scipy(stride, height, products):
    random = np.random.default_rng(0)
    x = random.normal(size=(1, height, 16, 2)).astype("f")
    kernel = random.normal(size=(2 * stride, 2 * stride, 2, 1)).astype("f")
    kernels = cpu.transform_kernel(kernel, stride, height)
    assert len(kernels) == products
    got = jax.jit(lambda: cpu.convolve(x, kernels, stride, folded.convolve))()
    expected = correlate(x[0], kernel[..., 0], mode="valid")[::stride, ::stride]
    assert_allclose(got[0], expected, atol=1e-4)


def test_winograd_declines_other_shapes():
    assert cpu.transform_kernel(np.ones((3, 3, 1, 1)), 1, 9) is None
    assert cpu.transform_kernel(np.ones((4, 4, 1, 1)), 2, 12) is None


def test_continuous_actions_span_their_bounds_and_broken_ones_are_marked():
    policy = Policy(PolicySettings(hidden=()), VECTORS)
    layers = [folded.Layer(jnp.eye(3, 2), jnp.zeros(2))]
    seen = np.float32([[0, 0, 0], [50, -50, 0], [np.inf, 0, 0]])
    assert_allclose(policy.act(layers, seen, 0), [[0, 0.5], [2, 0], [np.nan, np.nan]])


def test_discrete_actions_are_the_argmax_and_broken_ones_are_marked():
    policy = Policy(PolicySettings(hidden=()), spaces((2,), Discrete(2)))
    layers = [folded.Layer(jnp.eye(2), jnp.zeros(2))]
    assert_array_equal(policy.act(layers, np.float32([[1, 2], [2, 1], [np.nan, 1]]), 0), [1, 0, -1])


def test_a_saved_policy_loads_whole_and_a_misfit_is_refused():
    policy = Policy(PolicySettings(virtual_batch_norm=True), VECTORS)
    original = policy.initial(KEY, 1.0), filled_context(policy, VECTORS)
    saved = policy.save(*original)
    jax.tree.map(assert_array_equal, policy.load(saved), original)
    with pytest.raises(InputError, match="params/layer0/kernel"):
        Policy(PolicySettings(virtual_batch_norm=True, hidden=(8,)), VECTORS).load(saved)


def moments_of(groups):
    rows = [(len(group), group.mean(axis=0), group.var(axis=0)) for group in groups]
    return Moments(*(jnp.asarray(np.float32(part)) for part in zip(*rows, strict=True)))


@given(arrays(float, (12, 2), elements=st.floats(-100, 100)), st.integers(1, 5))
def test_merged_moments_equal_those_of_all_the_data(data, cut):
    with jax.numpy_rank_promotion("raise"):
        both = jnp.ones(2, bool)
        first = merge(Moments.empty((2,)), moments_of([data[:cut], data[cut:6]]), both)
        merged = merge(first, moments_of([data[6:7], data[7:]]), both)
    assert merged.count == 12
    assert_allclose(merged.mean, data.mean(axis=0), atol=1e-4)
    assert_allclose(merged.variance, data.var(axis=0), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("poison", "usable"), [(np.nan, True), (1e30, True), (7.0, False)])
def test_a_failed_group_leaves_no_trace_in_the_moments(poison, usable):
    groups = moments_of([np.array([[1.0], [3.0]]), np.array([[poison], [poison]])])
    merged = merge(Moments.empty((1,)), groups, jnp.array([True, usable]))
    assert [float(part.sum()) for part in merged] == [2, 2, 1]


def test_compressed_observations_pass_through_arcsinh_before_the_normaliser():
    plain, compressing = (
        Policy(PolicySettings(compress_observations=on), VECTORS) for on in (False, True)
    )
    context, raw = filled_context(plain, VECTORS), 30 * observations(VECTORS, 5)
    vector = plain.initial(KEY, 0.5)
    expected = plain.act(plain.prepare(vector, context), np.log(raw + np.hypot(raw, 1)), 0)
    assert_allclose(compressing.act(plain.prepare(vector, context), raw, 0), expected, atol=1e-3)
    assert not Policy(
        PolicySettings(compress_observations=True), ATARI
    ).settings.compress_observations
