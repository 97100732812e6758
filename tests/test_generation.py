"""The embedding, its decodings, and a generation on a plain function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from searches import build as build_any

from jaxsaerl import embedding
from jaxsaerl.algorithms.generation import Outcome
from jaxsaerl.search.elite import MOST_DEFENCES, Candidate, Elite, break_tie, challenge, validate

pytestmark = pytest.mark.usefixtures("strict_ranks")
KEY, SIZE, CODE = jax.random.key(0), 203, 8
START = np.random.default_rng(0).normal(size=(6, SIZE)).astype(np.float32)
draw = jax.jit(embedding.random, static_argnums=(1, 2))


@given(st.integers(0, 1000), st.sampled_from([(203, 8), (64, 5), (5, 12)]))
def test_encoding_is_least_squares_and_decoding_a_product(seed, sizes):
    basis = draw(jax.random.key(seed), *sizes)
    matrix = np.asarray(basis.matrix, float)
    vectors = np.random.default_rng(seed).normal(size=(3, sizes[0]))
    codes = np.linalg.lstsq(matrix, vectors.T)[0].T
    np.testing.assert_allclose(embedding.encode(basis, vectors), codes, atol=2e-4)
    np.testing.assert_allclose(embedding.decode(basis, codes), codes @ matrix.T, atol=1e-4)


def test_the_embedding_works_under_vmap_and_grad_and_refuses_other_sizes():
    bases, code = jax.vmap(draw, (0, None, None))(jax.random.split(KEY), 64, 5), jnp.arange(5.0)
    there_and_back = jax.vmap(lambda basis: embedding.encode(basis, embedding.decode(basis, code)))
    np.testing.assert_allclose(jax.jit(there_and_back)(bases), [code, code], atol=1e-4)
    basis = draw(KEY, 64, 5)
    np.testing.assert_allclose(jax.jacrev(embedding.decode, 1)(basis, code), basis.matrix, 1e-6)
    with pytest.raises(AssertionError, match="shape"):
        embedding.encode(basis, code)
    with pytest.raises(TypeError, match="only decodes"):
        embedding.encode(embedding.random(KEY, 5, 5, encodes=False), code)


def test_the_matrix_is_standard_normal_and_its_slabs_differ():
    matrix = np.asarray(draw(KEY, 2000, 10).matrix)
    assert stats.kstest(matrix.ravel(), "norm").pvalue > 0.01
    assert len(np.unique(matrix, axis=0)) == len(matrix)


def build(decoding, surrogate="fuzzy", candidates=3, phase=30):
    step_size = 0.01 if decoding == "subspace" else 0.05
    embedding = "random" if decoding else "none"
    parts = {"embedding": embedding, "decoding": decoding, "code_size": CODE, "phase": phase}
    use = {"surrogate": surrogate, "candidates": candidates, "trust": False}
    return build_any(SIZE, search="ncs", step_size=step_size, **parts, **use)


def closeness(vectors):
    return -jnp.sum(vectors**2, axis=1)


def generations(saerl, count, objective=closeness):
    """Yields the state that was asked, the matrix, the proposal and the metrics."""
    ask, tell, rebase = map(jax.jit, (saerl.ask, saerl.tell, saerl.rebase))
    state, phase, basis = saerl.init(KEY, START), 0, saerl.decoding.draw(KEY)
    for generation in range(count):
        keys = jax.random.split(jax.random.key(generation), 3)
        if (due := max(generation - 1, 0) // (saerl.decoding.phase or count)) != phase:
            phase, basis = due, saerl.decoding.draw(keys[0])
            state = rebase(KEY, state, basis, START[0])
        proposal = ask(keys[1], state, basis)
        after, metrics = tell(keys[2], state, basis, proposal, Outcome(objective(proposal.vectors)))
        yield state, basis and np.asarray(basis.matrix, float), proposal, metrics
        state = after


def outside(matrix, vectors):
    """The share of the vectors' length that lies outside the matrix's columns."""
    residual = vectors.T - matrix @ np.linalg.lstsq(matrix, vectors.T)[0]
    return np.linalg.norm(residual) / np.linalg.norm(vectors)


@pytest.mark.parametrize("decoding", [None, "subspace", "candidate", "literal"])
def test_each_decoding_plays_the_initial_policies_and_then_what_it_promises(decoding):
    first, (state, matrix, proposal, _) = generations(build(decoding), 2)
    np.testing.assert_array_equal(first[2].vectors, START)
    np.testing.assert_allclose(state.search.fitness, (START**2).sum(axis=1), rtol=1e-5)
    vectors = np.asarray(proposal.vectors)
    if decoding == "subspace":
        assert outside(matrix, vectors - START) < 1e-4
        assert np.std(proposal.draw.points) == pytest.approx(0.01, rel=0.3)
    elif decoding == "literal":
        assert outside(matrix, vectors) < 1e-4
        assert (vectors**2).sum() / (START**2).sum() == pytest.approx(CODE / SIZE, rel=0.5)
        np.testing.assert_array_equal(proposal.draw.points, vectors)
    else:
        assert np.std(vectors - START) == pytest.approx(0.05, rel=0.1)
        assert matrix is None or outside(matrix, vectors - START) > 0.9


def test_a_new_phase_moves_each_anchor_to_its_best_and_starts_again():
    *phase, (state, matrix, _, _) = generations(build("subspace", phase=7), 9)
    played = np.array([proposal.vectors for _, _, proposal, _ in phase])
    best = played[(played**2).sum(axis=2).argmin(axis=0), np.arange(6)]
    np.testing.assert_array_equal(state.decoding.anchors, best)
    assert not np.array_equal(best, START)
    assert not np.array_equal(matrix, phase[-1][1])
    assert (phase[-1][0].search.std != np.float32(0.01)).any()
    assert (state.search.std == np.float32(0.01)).all() and not state.search.population.any()
    assert np.isfinite(state.surrogate.model.returns).sum() == 6


def test_the_surrogate_raises_the_returns_of_what_plays_where_it_can_predict_them():
    def late_mean(surrogate):
        saerl = build("subspace", surrogate, candidates=10)
        *_, (_, _, proposal, _) = generations(saerl, 30, lambda v: (v - START).sum(axis=1))
        return (proposal.vectors - START).sum(axis=1).mean()

    assert late_mean("fuzzy") > late_mean("none") > 0


@pytest.mark.parametrize("decoding", [None, "subspace", "candidate"])
@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_a_process_whose_children_all_fail_keeps_its_parent_and_harms_no_other(decoding, broken):
    def objective(vectors):
        return closeness(vectors).at[2].set(broken)

    *_, (state, _, proposal, metrics) = generations(build(decoding, phase=10), 25, objective)
    others = np.arange(6) != 2
    parents = state.decoding.anchors if decoding == "subspace" else state.search.population
    np.testing.assert_array_equal(parents[2], START[2])
    assert np.isfinite(state.search.fitness).tolist() == others.tolist()
    assert np.isfinite(proposal.vectors).all() and np.isfinite(metrics["diversity"])
    assert -state.search.best_fitness > closeness(START[others]).max()


def contest(*rounds, elite=None):
    """Member i of round r is the vector [10 r + i]."""
    elite = elite or Elite.none_yet(Candidate(jnp.array([-1.0]), None))
    for number, returns in enumerate(rounds):
        vectors = 10.0 * number + jnp.arange(len(returns))[:, None]
        elite = challenge(elite, vectors, None, jnp.array(returns, float))
    return elite


@pytest.mark.parametrize(
    ("rounds", "holder", "best", "tied"),
    [
        ([[[1, 1], [2, 4]], [[0, 5], [2, 2]]], 1, 3, False),
        ([[[-9, -9], [-8, -8]], [[-7, -7], [-8, -8]]], 10, -7, False),
        ([[[1, 1], [2, 2]], [[np.nan, 9], [np.inf, 9]]], 1, 2, False),
        ([[[1, 1], [2, 4]], [[1, 5], [0, 0]]], 1, 3, False),  # A tie by chance.
        ([[[1, 1], [1, 1]], [[1, 1], [1, 1]]], 0, 1, False),  # A floor.
        ([[[1, 1], [5, 5]], [[5, 5], [0, 5]]], 1, 5, True),
    ],
)
def test_the_elite_is_the_best_so_far(rounds, holder, best, tied):
    elite = contest(*rounds)
    assert (elite.policy.vector[0], elite.best_return, elite.contested) == (holder, best, tied)


@pytest.mark.parametrize(("replay", "holder"), [([5, 5], 1), ([5, 4], 10), ([5, np.nan], 10)])
def test_a_holder_keeps_its_place_only_by_matching_its_rival(replay, holder):
    elite = break_tie(contest([[1, 1], [5, 5]], [[5, 5], [0, 5]]), jnp.array(replay, float))
    assert (elite.policy.vector[0], elite.contested) == (holder, False)


def test_tie_breaks_end_once_the_holder_is_proven():
    elite, played = contest([[5, 5], [0, 0]]), 0
    for _ in range(2 * MOST_DEFENCES):
        elite = contest([[0, 0], [5, 5]], elite=elite)
        if elite.contested:
            elite, played = break_tie(elite, jnp.full(2, 5.0)), played + 1
    assert (played, elite.policy.vector[0]) == (MOST_DEFENCES, 0)


@pytest.mark.parametrize(
    ("rounds", "holder", "mean", "played"),
    [
        ([[5, 5], [4, 6], [9, 1]], 11, 5, 3),
        ([[4, 4], [9, 9], [9, 9]], 1, 4, 1),  # A tie keeps the elite, and ends the validation.
        ([[9, 9], [0, 0], [0, 0]], 1, 4, 3),
        ([[9, np.nan], [9, 9], [9, 9]], 11, 9, 3),  # A failure counts as its worst return.
        ([[np.nan, np.nan], [9, 9], [9, 9]], 1, 4, 1),
    ],
)
def test_with_validation_a_lucky_fitness_does_not_make_the_elite(rounds, holder, mean, played):
    elite = contest([[0], [9]], elite=Elite.none_yet(Candidate(jnp.array([-1.0]), None), True))
    elite, asked = validate(elite, lambda _: (np.array([3, 5]), 7), 3)[0], []
    assert not contest([[4], [3]], elite=elite).contested
    elite = contest([[0], [0]], [[0], [100]], elite=elite)
    assert elite.contested and elite.policy.vector[0] == 1
    elite, frames = validate(elite, lambda i: asked.append(i) or (np.array(rounds[i]), 7), 3)
    assert frames == 7 * played
    assert (elite.policy.vector[0], elite.validation_return, len(asked)) == (holder, mean, played)
    assert elite.best_return == 100 and not elite.contested
