"""The cheetah and the ant, against MuJoCo's own Python bindings on Gym's unedited models."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxsaerl.envs.locomotion import (
    BODIES,
    built_in_family,
    centre_of_mass,
    locomotion,
    root_rotation,
)
from jaxsaerl.envs.physics import brax_environment, gym_model, mujoco_simulator
from jaxsaerl.maml import Gaussian
from jaxsaerl.rollout.tasks import TaskCollector
from jaxsaerl.runtime.compilation import jit
from jaxsaerl.settings.meta import TaskSettings

STARTS = {"cheetah": [0] * 9, "ant": [0, 0, 0.55, 1, 0, 0, 0, 0, 1, 0, -1, 0, -1, 0, 1]}


@pytest.fixture(autouse=True)
def _mujoco_logs_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plain_mujoco(body):
    model = mujoco.MjModel.from_xml_path(str(gym_model(BODIES[body])))
    return model, mujoco.MjData(model)


def assert_original_resets(body, q, qd):
    assert_allclose(q.mean(0), STARTS[body], atol=0.004)
    assert_allclose([(q - STARTS[body]).std(), qd.std()], [0.01, 0.1], rtol=0.08)


@pytest.mark.parametrize("body", BODIES)
def test_the_centre_of_mass_and_the_rotation_are_mujocos(body):
    model, data = plain_mujoco(body)
    data.qpos = np.random.default_rng(0).normal(size=model.nq)
    q = jnp.array(data.qpos)
    mujoco.mj_forward(model, data)
    assert_allclose(centre_of_mass(model, q), data.subtree_com[1], atol=1e-5)
    if body == "ant":
        assert_allclose(root_rotation(q), data.xmat[1], atol=1e-5)


@pytest.mark.parametrize("body", BODIES)
def test_the_pool_has_the_original_resets_and_steps_as_plain_mujoco_does(body):
    model, data = plain_mujoco(body)
    simulator = mujoco_simulator(BODIES[body])
    pool = simulator.open(list(range(100)))
    states = pool.reset()
    assert_original_resets(body, states[:, : model.nq], states[:, model.nq : -1])
    if body == "ant":  # MuJoCo derives the softness of contacts from the pose in `qpos0`.
        standing = mujoco.MjData(model)
        standing.qpos = STARTS[body]
        mujoco.mj_forward(model, standing)
        _soften_as_in(model, standing)
    state = states[7]
    data.qpos, data.qvel = state[: model.nq], state[model.nq : -1]
    costs = []
    for action in np.random.default_rng(0).uniform(-1, 1, (25, model.nu)):
        data.ctrl = action
        mujoco.mj_step(model, data, {"cheetah": 1, "ant": 2}[body])
        mujoco.mj_rnePostConstraint(model, data)
        before, ((state,), _) = state, pool.step(action[None], np.array([7]))
        assert_allclose(state[:-1], [*data.qpos, *data.qvel], atol=2e-3)
        costs.append((state[-1], 5e-4 * np.sum(data.cfrc_ext.clip(-1, 1) ** 2) * (body == "ant")))
    assert_allclose(*np.transpose(costs), atol=1e-5)
    assert body == "cheetah" or np.max(costs) > 1e-3
    mujoco.mj_forward(model, data)
    mujoco.mj_subtreeVel(model, data)
    velocity = simulator.outcome(before, state)["velocity"]
    assert_allclose(velocity, data.subtree_linvel[1, 0], atol=0.05)
    assert simulator.observe(state).shape == ({"cheetah": 20, "ant": 41}[body],)


def _soften_as_in(model, data):
    """Set the inverse weights as MuJoCo's documentation defines them, in the pose of `data`."""
    inverse = np.zeros((model.nv, model.nv))
    mujoco.mj_solveM(model, data, inverse, np.eye(model.nv))
    model.dof_invweight0[6:] = inverse.diagonal()[6:]
    for body in range(1, model.nbody):
        jacobian = np.zeros((3, model.nv))
        mujoco.mj_jacBodyCom(model, data, jacobian, None, body)
        model.body_invweight0[body, 0] = np.trace(jacobian @ inverse @ jacobian.T) / 3


@pytest.mark.parametrize(
    ("name", "goal", "reward"),
    [
        ("cheetah-velocity", 2.0, -1.5 - 0.05 * 2 - 0.01),
        ("cheetah-direction", 0.99, -0.5 - 0.05 * 2 - 0.01),
        ("cheetah-direction", 1.0, 0.5 - 0.05 * 2 - 0.01),
        ("ant-velocity", 0.25, 1.05 - 0.25 - 0.005 * 2 - 0.01),
        ("ant-direction", 1.49, -0.5 + 0.05 - 0.005 * 2 - 0.01),
        ("ant-direction", 1.5, 0.5 + 0.05 - 0.005 * 2 - 0.01),
    ],
)
def test_rewards_by_hand(name, goal, reward):
    family = locomotion(name, BODIES[name.split("-")[0]], None)
    outcome = {"velocity": 0.5, "contact_cost": 0.01}
    assert_allclose(family.reward(goal, outcome, jnp.array([1.0, -1.0, 0])), reward, rtol=1e-5)


def test_the_ant_ends_outside_its_heights():
    family = locomotion("ant-velocity", BODIES["ant"], None)
    ends = [family.ends(0, {"height": height}) for height in (0.19, 0.21, 0.99, 1.01)]
    assert ends == [True, False, False, True]


@pytest.mark.parametrize(("scale", "seen"), [(None, 0.3), (1, 3)])
def test_the_velocity_scale_changes_only_the_observed_velocities(scale, seen):
    tasks = TaskSettings(tasks="cheetah-velocity", physics="mujoco", velocity_scale=scale)
    state = jnp.array([0.5] * 9 + [3.0] * 9 + [0])
    observed = built_in_family(tasks.resolve()).simulator.observe(state)
    assert_allclose(observed[:17], [0.5] * 8 + [seen] * 9, rtol=1e-6)


@pytest.mark.parametrize(("body", "places"), [("cheetah", [17]), ("ant", [0, 1, 38, 39])])
def test_hiding_the_position_changes_nothing_else(body, places):
    state = jnp.arange(1.0, {"cheetah": 20, "ant": 31}[body])
    tasks = TaskSettings(tasks=f"{body}-velocity", physics="mujoco").resolve()
    shown, hidden = (
        built_in_family(replace(tasks, hide_position=hide)).simulator.observe(state)
        for hide in (False, True)
    )
    assert np.flatnonzero(shown != hidden).tolist() == places and not hidden[shown != hidden].any()


def flail(name, **physics):
    """Random actions of three sizes, the first of which is none."""
    family = built_in_family(TaskSettings(tasks=name, velocity_scale=1, **physics).resolve())
    size = family.simulator.action_size

    def policy(log_std, seen):
        return Gaussian(jnp.zeros((len(seen), size)), jnp.full(size, log_std))

    keys = jax.random.split(jax.random.key(0), 3)
    collector = TaskCollector(family, policy, 25, 3)
    return collector.episodes(jnp.array([-30.0, -2, 0]), jnp.ones(3), keys)


@pytest.mark.slow
def test_a_still_ant_on_mujoco_lasts_and_a_wild_one_does_not():
    _, summary = flail("ant-velocity", physics="mujoco")
    assert summary.length[0] == 200 and summary.length[2] < 190
    assert_allclose(
        summary.returns[0], 200 * (1.05 - 1 - summary.measures["contact_cost"][0]), atol=1
    )


@pytest.mark.slow
@pytest.mark.parametrize("body", BODIES)
def test_brax_moves_as_mujoco_does(body, tmp_path, monkeypatch):
    # Gym's ant has a contact margin that Brax's lacks, and that alone holds it 2 cm higher.
    bare = tmp_path / "model.xml"
    bare.write_text(gym_model(BODIES[body]).read_text().replace('margin="0.01"', ""))
    monkeypatch.setattr("jaxsaerl.envs.physics.gym_model", lambda body: bare)
    (played, brax), (truth, real) = (
        flail(f"{body}-velocity", physics=p) for p in ("brax", "mujoco")
    )
    first, size = np.asarray(played.observations[:, :, 0]).reshape(75, -1), len(STARTS[body])
    if body == "cheetah":  # whose observation leaves out x
        first = np.column_stack([first[:, 0], first])
    assert_original_resets(body, first[:, :size], first[:, size : 2 * size - (body == "ant")])
    # The first 0.08 s of the cheetah's fall, or the ant's landing, shows the length of a step.
    heights = [x.observations[0, :, :8, -1].mean(0) for x in (played, truth)]
    assert_allclose(*heights, atol=0.01)
    assert_allclose(brax.returns[:2], real.returns[:2], atol=12)
    assert brax.blown_up.sum() == 0 and (brax.measures["contact_cost"] == 0).all()


def assert_solves_follow_the_loop(program):
    """Two batched LAPACK calls that run at once can deadlock a CPU with two cores."""
    waiting, solves = set(), set()
    for name, operation in re.findall(r"(%\S+) = (.*)", program.partition("\nENTRY")[2]):
        newton = re.search(r' while\(.*op_name="[^"]*/while"', operation)  # Scatters loop too.
        if newton or waiting & set(re.findall(r"%[\w.-]+", operation)):
            waiting.add(name)
        if 'custom_call_target="lapack' in operation:
            solves.add(name)
    assert solves <= waiting
    assert solves or jax.default_backend() != "cpu"


@pytest.mark.slow
@pytest.mark.parametrize("body", BODIES)
def test_a_generalized_substep_in_contact_is_mujocos_on_the_same_model(body):
    substeps = TaskSettings(tasks=f"{body}-velocity").resolve().substeps
    env = brax_environment(BODIES[body], "generalized", substeps)
    from jaxsaerl.envs.physics import Joints, substep

    model, random, steps = env.sys.mj_model, np.random.default_rng(0), []
    model.opt.timestep = {"cheetah": 0.01, "ant": 0.005}[body]
    model.opt.iterations, data = 100, mujoco.MjData(model)
    for step in range(1000):
        if step % 100 == 0:
            data.qpos, data.qvel = STARTS[body], 0
        data.ctrl = random.uniform(-0.7, 0.7, model.nu)
        before = data.qpos.copy(), data.qvel.copy(), data.ctrl.copy()
        mujoco.mj_step(model, data)
        if data.ncon:
            steps.append((*before, data.qvel.copy()))
    *starts, truth = map(np.array, zip(*steps, strict=True))
    move = jit(jax.vmap(lambda q, qd, action: substep(env.sys, Joints(q, qd), action)))
    move = move.lower(*starts).compile()
    assert_solves_follow_the_loop(move.as_text())
    errors = np.abs(move(*starts).qd - truth).max(1)
    assert len(errors) > 200 and np.quantile(errors, 0.98) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", ["mjx", "spring", "positional"])
def test_the_other_pipelines_keep_the_length_of_a_step(pipeline):
    played, summary = flail("cheetah-velocity", pipeline=pipeline)
    heights = played.observations[0, :, :, -1].mean(0)
    assert_allclose(heights[0] - heights[8], 9.81 * 0.08**2 / 2, atol=0.007)
    assert np.isfinite(summary.returns).all() and summary.blown_up.sum() == 0
