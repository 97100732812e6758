"""The cheetah and the ant on real MuJoCo, through EnvPool.

EnvPool can only reset to a model's own pose, and has one scale s for the noise: U(±s) on
positions and N(0, s²) on velocities. Two edits of the model give the original resets. The ant
is drawn in its starting pose, which changes nothing but the softness that MuJoCo derives from
that pose for contacts. And time is counted in a unit that makes s right for both noises, whose
ratio is a time; that changes no motion.
"""

import math
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import envpool
import jax
import mujoco
import numpy as np

from jaxsaerl.envs.tasks.family import Outcome, PooledSimulator
from jaxsaerl.envs.tasks.kinematics import centre_of_mass
from jaxsaerl.envs.tasks.locomotion import POSITION_NOISE, VELOCITY_NOISE, Body
from jaxsaerl.runtime.memory import usable_cores

_TASKS = {"half_cheetah": "HalfCheetah-v4", "ant": "Ant-v4"}
_MODELS = Path("mujoco", "assets_gym")
_TIMESTEP = 0.01
_NOISE = math.sqrt(3) * POSITION_NOISE
_UNIT = _NOISE / VELOCITY_NOISE  # seconds
_CONTACT_COST = 5e-4

# The attributes that hold a time, and the power of it in each of their values.
_TIME_POWERS = {
    "timestep": (1,),
    "gravity": (-2, -2, -2),
    "stiffness": (-2,),
    "damping": (-1,),
    "gear": (-2,),
    "solref": (1, 0),
    "solreflimit": (1, 0),
}


def gym_model(body: Body) -> Path:
    """Gym's model of `body`, as EnvPool ships it."""
    assets = envpool.make_spec(_TASKS[body.name]).config.base_path
    return Path(assets, _MODELS, f"{body.name}.xml")


def _strip(model: ElementTree.Element) -> None:
    """Drop the textures, which take most of the time of building a pool."""
    for part in (*model.findall("asset"), *model.findall("size")):
        model.remove(part)
    ElementTree.SubElement(model, "size", memory="512K")
    for geom in model.iter("geom"):
        geom.attrib.pop("material", None)


def _set_density(model: ElementTree.Element) -> None:
    """State a total mass as a density, since MuJoCo warns that `settotalmass` is going away."""
    total = model.findall("compiler")[0].attrib.pop("settotalmass", None)
    if total is not None:
        at_default = _compile(model).body_mass.sum()
        model.findall("default/geom")[0].set("density", str(1000 * float(total) / at_default))


def _stand(model: ElementTree.Element) -> None:
    """Redraw the ant at height 0.55 with its ankles at ±1 rad, keeping each joint's zero."""
    for part in model.iter("body"):
        for joint in part.findall("joint"):
            if joint.get("type") == "free":
                part.set("pos", "0 0 0.55")
            elif joint.get("name", "").startswith("ankle"):
                degrees = math.copysign(math.degrees(1), float(joint.attrib["range"].split()[0]))
                joint.set("ref", repr(degrees))
                part.set("axisangle", f"{joint.attrib['axis']} {degrees!r}")


def _change_time_unit(model: ElementTree.Element) -> None:
    # MuJoCo's implicit defaults are in seconds too, so they are spelled out first.
    for path, name, value in (
        ("option", "gravity", "0 0 -9.81"),
        ("default/geom", "solref", "0.02 1"),
        ("default/joint", "solreflimit", "0.02 1"),
    ):
        model.findall(path)[0].attrib.setdefault(name, value)
    for element in model.iter():
        for name in element.attrib.keys() & _TIME_POWERS.keys():
            pairs = zip(element.attrib[name].split(), _TIME_POWERS[name], strict=True)
            element.set(name, " ".join(repr(float(x) / _UNIT**power) for x, power in pairs))


def _compile(model: ElementTree.Element) -> Any:
    return mujoco.MjModel.from_xml_string(ElementTree.tostring(model, encoding="unicode"))


def _edited_model(body: Body) -> ElementTree.Element:
    model = ElementTree.parse(gym_model(body)).getroot()
    _strip(model)
    _set_density(model)
    _stand(model)
    _change_time_unit(model)
    return model


class _Pool:
    """States are [joint positions, their velocities per second, the step's contact cost]."""

    def __init__(self, body: Body, xml: str, model: Any, seeds: list[int]) -> None:
        self._positions, self._size = model.nq, model.nq + model.nv
        with tempfile.TemporaryDirectory() as assets:
            Path(assets, _MODELS).mkdir(parents=True)
            for suffix in ("", "_envpool"):  # EnvPool prefers the second name where it exists
                Path(assets, _MODELS, f"{body.name}{suffix}.xml").write_text(xml)
            self._pool = envpool.make_gymnasium(
                _TASKS[body.name],
                num_envs=len(seeds),
                num_threads=usable_cores(),
                seed=seeds,
                base_path=assets,
                frame_skip=round(body.seconds / _TIMESTEP),
                reset_noise_scale=_NOISE,
                exclude_current_positions_from_observation=False,
                **_contact_options(body),
            )

    def reset(self, ids: np.ndarray | None = None) -> np.ndarray:
        return self._states(*self._pool.reset(None if ids is None else ids.astype(np.int32)))

    def step(self, actions: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        seen, _, ended, _, info = self._pool.step(actions.astype(np.float64), ids.astype(np.int32))
        order = np.argsort(info["env_id"])
        return self._states(seen, info), ended[order]

    def _states(self, seen: np.ndarray, info: dict[str, np.ndarray]) -> np.ndarray:
        q, qd = seen[:, : self._positions], seen[:, self._positions : self._size] / _UNIT
        cost = -info.get("reward_contact", np.zeros(len(seen)))
        return np.column_stack([q, qd, cost])[np.argsort(info["env_id"])].astype(np.float32)


def _contact_options(body: Body) -> dict[str, Any]:
    if body.heights is None:
        return {}
    newton = _UNIT**2
    return {
        "use_contact_force": True,
        "post_constraint": True,
        "contact_force_min": -newton,
        "contact_force_max": newton,
        "contact_cost_weight": _CONTACT_COST / newton**2,
        "healthy_z_min": body.heights[0],
        "healthy_z_max": body.heights[1],
    }


def mujoco_simulator(body: Body) -> PooledSimulator:
    """`body` on MuJoCo."""
    edited = _edited_model(body)
    xml, model = ElementTree.tostring(edited, encoding="unicode"), _compile(edited)

    def centre(state: jax.Array) -> jax.Array:
        return centre_of_mass(model, state[: model.nq])

    def observe(state: jax.Array) -> jax.Array:
        return body.observe(state[: model.nq], state[model.nq : -1], centre(state))

    def outcome(before: jax.Array, after: jax.Array) -> Outcome:
        return body.outcome(centre(before), centre(after), after[: model.nq], after[-1])

    size = jax.eval_shape(observe, np.zeros(model.nq + model.nv + 1, np.float32)).shape[0]
    return PooledSimulator(model.nu, size, partial(_Pool, body, xml, model), observe, outcome)
