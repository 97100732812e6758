"""Pictures against the geometry that they show."""

import mujoco
import numpy as np
import pytest
from films import middle

from jaxsaerl.deploy import bodies, scenes, views
from jaxsaerl.deploy.bodies import brax_model
from jaxsaerl.deploy.scenes import BLUE, GREEN, ORANGE, Recording
from jaxsaerl.envs.load import load
from jaxsaerl.settings.catalogue import ENVIRONMENTS
from jaxsaerl.settings.environment import EnvSettings

CENTRE = np.array([240, 160])


def lean(offset):
    """The angle of an offset in pixels, clockwise from straight up."""
    return np.arctan2(offset[0], -offset[1])


@pytest.mark.parametrize("angle", [-2.5, -0.7, 0.0, 1.6])
def test_a_pendulum_leans_anticlockwise_by_its_angle(angle):
    picture = scenes.pendulum(np.array([np.cos(angle), np.sin(angle), 0]))
    assert lean(middle(picture, ORANGE) - CENTRE) == pytest.approx(-angle, abs=0.06)


def test_a_cart_moves_right_and_its_pole_leans_right_as_they_grow():
    def places(x, angle):
        picture = scenes.cart_pole(np.array([x, 0, angle, 0]))
        return middle(picture, BLUE)[0], middle(picture, ORANGE)[0]

    (cart, pole), (moved, leaning) = places(0, 0), places(1, 0.2)
    assert cart == pytest.approx(240, abs=1) and pole == pytest.approx(240, abs=3)
    # The middle of a pole that is one metre long.
    assert (leaning - pole) / (moved - cart) == pytest.approx(1 + 0.5 * np.sin(0.2), abs=0.02)


def test_an_acrobots_second_angle_counts_from_its_first_link():
    picture = scenes.acrobot(np.array([0, 1, 0, 1, 0, 0]))  # a quarter turn each
    assert lean(middle(picture, BLUE) - CENTRE) == pytest.approx(np.pi / 2, abs=0.06)
    assert lean(middle(picture, ORANGE) - CENTRE) == pytest.approx(np.arctan(2), abs=0.06)


def test_a_car_is_lowest_in_the_valley_and_reaches_the_flag():
    pictures = [scenes.mountain_car(0.5)(np.array([x, 0])) for x in (-1.1, -np.pi / 6, 0.5)]
    left, valley, top = (middle(picture, ORANGE) for picture in pictures)
    assert left[0] < valley[0] < top[0] and top[1] < left[1] < valley[1]
    assert top[0] == pytest.approx(middle(pictures[2], GREEN)[0], abs=15)


def test_a_grid_colours_each_channels_cell():
    cells = np.zeros((1, 10, 10, 4))
    cells[0, 9, 2, 0] = cells[0, 1, 7, 3] = 1
    (picture,) = scenes.observation_scene(cells)([0])
    np.testing.assert_allclose(middle(picture, GREEN), [2.5 * 32, 9.5 * 32], atol=1)
    np.testing.assert_allclose(middle(picture, BLUE), [7.5 * 32, 1.5 * 32], atol=1)


@pytest.mark.parametrize("shape", [(1,), (500,), (3, 4), (600, 2), (9, 9, 3), (2, 3, 4, 5)])
def test_any_observation_has_a_picture_with_room_for_a_caption(shape):
    seen = np.random.default_rng(0).normal(size=(2, *shape))
    seen[1].flat[0] = np.nan
    first, second = scenes.observation_scene(seen)([0, 1])
    assert first.size == second.size and 320 <= first.width <= 480 and first.height <= 480
    assert first.tobytes() != second.tobytes()


def test_a_path_ends_on_its_goal():
    path = np.array([[0, 0], [0.2, 0], [0.4, 0.3]])
    start, end = scenes.path_scene(path, path[2], 0.5)([0, 2])
    np.testing.assert_allclose(middle(start, BLUE), [160, 160], atol=2)
    assert lean(middle(end, BLUE) - 160) == pytest.approx(np.arctan2(4, 3), abs=0.03)
    assert middle(end, BLUE)[0] == pytest.approx(middle(start, GREEN)[0], abs=2)


def test_the_camera_follows_a_body_while_the_floor_moves():
    model = brax_model("halfcheetah")
    poses = np.tile(model.qpos0, (3, 1))
    poses[1, 0], poses[2] = 30.2, np.nan
    here, far, _ = map(np.asarray, bodies.body_scene(model, poses)([0, 1, 2]))
    np.testing.assert_allclose(middle(here, ORANGE), middle(far, ORANGE), atol=1)
    assert (here[280:] != far[280:]).mean() > 0.2


@pytest.mark.parametrize("name", ENVIRONMENTS["brax"])
def test_each_of_braxs_bodies_is_in_view(name):
    model = brax_model(name)
    (picture,) = bodies.body_scene(model, model.qpos0[None])([0])
    rows, columns = np.nonzero(np.ptp(np.asarray(picture), axis=2) > 80)
    assert 0 < rows.min() < rows.max() < 319 and 0 < columns.min() < columns.max() < 479


def posed(monkeypatch, task):
    """A short episode's observations and rewards, and MuJoCo's data in the poses that are drawn."""
    env = load(EnvSettings(env=f"mujoco:{task}"))
    pool, actions = env.make_pool([7], 1), np.full((4, env.actions.size), 0.3, np.float32)
    first = pool.reset()
    steps = [pool.step(action[None], np.zeros(1, np.int32)) for action in actions]
    seen = np.concatenate([first, *(step.observations for step in steps)])
    monkeypatch.setattr(bodies, "body_scene", lambda *given: given)
    model, poses = views.mujoco_view(env, {}).scene(Recording(seen, actions, 7))
    states = [mujoco.MjData(model) for _ in poses]
    for data, q in zip(states, poses, strict=True):
        data.qpos[:] = q
        mujoco.mj_kinematics(model, data)
    return seen, np.concatenate([step.rewards for step in steps]), states


def test_a_cheetah_is_drawn_as_far_along_as_it_was_paid_for(monkeypatch):
    _, rewards, states = posed(monkeypatch, "HalfCheetah-v4")
    speeds = np.diff([data.qpos[0] for data in states]) / 0.05
    np.testing.assert_allclose(speeds - 0.1 * 6 * 0.3**2, rewards, atol=1e-5)


def test_arms_and_their_targets_are_drawn_where_they_are_observed(monkeypatch):
    seen, _, (data, *_) = posed(monkeypatch, "Reacher-v4")
    gap = data.body("fingertip").xpos - data.body("target").xpos
    np.testing.assert_allclose(gap, seen[0, 8:], atol=1e-5)
    seen, _, (data, *_) = posed(monkeypatch, "Pusher-v5")
    places = [data.body(name).xpos for name in ("tips_arm", "object", "goal")]
    np.testing.assert_allclose(np.ravel(places), seen[0, 14:], atol=1e-5)


def test_a_double_pendulums_angles_come_from_their_sines_and_cosines(monkeypatch):
    seen, _, (*_, data) = posed(monkeypatch, "InvertedDoublePendulum-v5")
    np.testing.assert_allclose(np.sin(data.qpos[1:]), seen[-1, 1:3], atol=1e-5)


@pytest.mark.parametrize("task", ENVIRONMENTS["mujoco"])
def test_each_mujoco_task_has_a_model_and_a_real_speed(task):
    assert 20 <= round(views.mujoco_view(load(EnvSettings(env=f"mujoco:{task}")), {}).rate) <= 125
