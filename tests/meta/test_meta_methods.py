from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from folders import metrics
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxsaerl
from jaxsaerl.base.estimates import interval
from jaxsaerl.maml import Gaussian
from jaxsaerl.meta.methods import GradientMethods
from jaxsaerl.meta.models import Scaling
from jaxsaerl.meta.sampler import Sampler
from jaxsaerl.runs.meta_testing import held_out, open_tester
from jaxsaerl.settings.meta import MamlSettings, MetaTestSettings

BATCH = 16 * 4  # frames: rollouts times horizon


@pytest.fixture(scope="module")
def trial(dial):
    """Trials of models that are just a dial's setting, and that learn at a rate of 0."""

    def policy(params, seen):
        return Gaussian(params["push"] * seen, params["log_std"])

    sampler = Sampler(
        dial, policy, Scaling.none(1), MamlSettings(iterations=1, rollouts=16), chunk=40
    )

    def make(pushes, goals, log_std=-20.0):
        log_stds = jnp.full((len(pushes), 1), float(log_std))
        models = {"push": jnp.array(pushes), "log_std": log_stds}
        goals = jnp.resize(jnp.array(goals), 40)
        keys = jax.random.split(jax.random.key(0), 40)
        return GradientMethods(sampler, models, keys, goals, 4, (0.0, 0.0))

    return make


@pytest.mark.parametrize(
    ("difference", "winners"), [(False, [0.1 - 0.25, 0.1 + 0.3]), (True, [0.1 - 0.3, 0.1 + 0.25])]
)
def test_esnps_injects_each_specialist_and_each_task_keeps_its_best(trial, difference, winners):
    result = trial([0.1, -0.5, 0.6, np.nan], [-0.3, 0.7], -10).esnps(0.5, 1.0, difference, True)
    assert_allclose(result.params[0]["push"][:2], winners, rtol=1e-5)
    assert_allclose(result.fresh[0].returns[:2], -4 * abs(winners - np.array([-0.3, 0.7])), 1e-3)


def test_the_adaptive_alpha_meets_the_threshold(trial):
    result = trial([0.0, -0.5, 1.5], [0.0], -1).esnps(None, 0.2, False, True)
    assert_allclose(result.notes["task_alphas"], 0.01 * 1.1**32, rtol=1e-5)  # the first above 0.2


def test_the_best_specialist_is_one_of_them_unchanged(trial):
    result = trial([-0.3, -0.5, 0.6], [-0.3, 0.7], -5).best_specialist()
    assert_allclose(result.params[4]["push"][:2], [-0.5, 0.6])


def test_the_noise_of_psne_has_the_given_size(trial):
    result = trial([0.1], [0.0], -1).psne(0.3, candidates=1)
    assert stats.kstest(result.params[4]["push"], stats.norm(0.1, 0.3).cdf).pvalue > 0.01


def test_fresh_rollouts_remove_the_luck_of_a_best_of_fourteen(trial):
    same = trial([0.0] * 15, [0.0], log_std=-1.0)
    result, truth = same.esnps(0.1, 1.0, False, False), -4 * np.exp(-1) * np.sqrt(2 / np.pi)
    assert np.mean(result.notes["selected_returns"]) > truth + 0.15
    assert_allclose(np.mean([summary.returns for summary in result.fresh]), truth, atol=0.03)


def test_the_papers_gradient_steps_and_every_frame_are_counted(trial):
    same = trial([0.0] * 15, [0.0], log_std=-1.0)
    for result, steps, other_batches in (
        (same.maml(), 4, 0),
        (same.maml_long(116, 0.0), 116, 0),
        (same.best_specialist(), 56, 14),
        (same.psne(0.01, 14), 60, 14),
        (same.esnps(0.1, 1.0, False, simplified=True), 60, 14),
        (same.esnps(None, 1.0, False, simplified=False), 116, 15),
    ):
        assert result.gradient_steps == steps
        assert_array_equal(result.frames, (steps + other_batches) * BATCH)
        assert result.episodes[-1] == (steps + other_batches) * 16


def test_the_interval_is_students():
    values = np.random.default_rng(0).normal(size=40)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert_allclose(interval([*values, np.nan]), (high - low) / 2)


def test_every_method_adapts_a_real_run_to_the_same_held_out_tasks(dial, dial_run):
    tester = open_tester(dial_run, dial, MetaTestSettings(), 8)
    methods = ("maml", "psne", "esnps", "esnps-simple", "best-specialist", "maml-long")
    results = {m: held_out(tester, MetaTestSettings(method=m, test_tasks=8)) for m in methods}
    assert [len(r["returns"]) for r in results.values()] == [5, 5, 5, 1, 5, 21]
    assert [r["gradient_steps"] for r in results.values()] == [4, 12, 20, 12, 8, 20]
    assert results["esnps-simple"]["returns"] == results["esnps"]["returns"][:1]
    for method in ("maml", "psne", "esnps", "best-specialist", "maml-long"):
        assert results[method]["returns"][-1] > results["maml"]["returns"][0]
        assert results[method]["goals"] == results["maml"]["goals"]
    tuning = results["maml-long"]["tuning"]
    assert results["maml-long"]["later_rate"] == tuning["rates"][np.argmax(tuning["returns"])]
    # Sharing a tester saves work and changes no result.
    assert jaxsaerl.meta_test(dial_run, tasks=dial, method="psne", test_tasks=8) == results["psne"]


def test_a_goal_may_be_an_index_and_an_end_a_number(dial, dial_run):
    family = replace(
        dial,
        sample=lambda key, region: jax.random.randint(key, (), 0, 2),
        reward=lambda goal, outcome, action: jnp.array([3.0, 7.0])[goal],
        ends=lambda goal, outcome: 1.0,  # as Brax gives `done`
    )
    assert jaxsaerl.adapt(dial_run, 1, tasks=family, steps=1).returns == [7, 7]
    with pytest.raises(jaxsaerl.InputError, match="one whole number"):
        jaxsaerl.adapt(dial_run, 0.5, tasks=family)


def test_adapt_gives_a_policy_that_walks_to_the_goal(navigation_run):
    goal, position = np.array([0.4, -0.3]), np.zeros(2)
    policy = jaxsaerl.adapt(navigation_run, goal, rollouts=40)
    for _ in range(100):
        position += 0.1 * np.asarray(policy(position))
    assert np.linalg.norm(position - goal) < 0.15
    assert policy.gradient_steps == 4 and policy.returns[-1] > policy.returns[0]
    sampled = policy(np.zeros((50, 2)), jax.random.key(0))
    assert sampled.std(0).min() > 0.1 and np.abs(sampled).max() == 1


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 1e-3), (1e7, 0)])
def test_the_rewards_unit_changes_nothing_that_esnps_learns(
    dial, small, dial_run, scale, offset, tmp_path
):
    family = replace(dial, reward=lambda *step: scale * dial.reward(*step) + offset)
    jaxsaerl.meta_train("esnps", family, 2, out=tmp_path, depth=1, **small)
    usual, other = (metrics(run)[1]["return_mean"] for run in (dial_run, tmp_path))
    assert (other - 4 * offset) / scale == pytest.approx(usual, abs=0.05)
    how = {"method": "esnps", "steps": 2}
    usual, other = (jaxsaerl.adapt(dial_run, 0.5, tasks=x, **how) for x in (dial, family))
    assert_allclose(other([1.0]), usual([1.0]), atol=0.01)


def test_the_observations_unit_changes_nothing_that_esnps_learns(small, tmp_path):
    # Three readings of one speed, so that a single run tries three units.
    def run(name, scales, offsets):
        def step(speed, action):
            speed = 0.5 * speed + 0.5 * action[0]
            return speed, speed * scales + offsets, {"speed": speed}

        def reward(goal, outcome, action):
            return -jnp.abs(outcome["speed"] - goal)

        simulator = jaxsaerl.Simulator(1, lambda key: (jnp.zeros(()), offsets), step)
        family = jaxsaerl.TaskFamily("cruise", simulator, 6, (-0.5, 0.5), reward)
        settings = small | {"depth": 1, "cg_iterations": 3, "out": tmp_path / name}
        jaxsaerl.meta_train("esnps", family, 3, **settings)
        policy = jaxsaerl.adapt(tmp_path / name, 0.4, tasks=family, method="esnps", steps=1)
        return [*policy.returns, *policy(0.3 * scales + offsets)]

    usual = run("usual", jnp.ones(3), jnp.zeros(3))
    other = run("other", jnp.array([1e-6, 1e7, 1]), jnp.array([0, 0, 1000.0]))
    assert_allclose(other, usual, atol=0.02)
