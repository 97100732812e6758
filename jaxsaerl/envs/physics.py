"""What moves the cheetah and the ant: one of Brax's pipelines, or MuJoCo through EnvPool."""

import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.scipy.linalg import solve

from jaxsaerl.envs.compiled import quietly
from jaxsaerl.envs.families import PooledSimulator, Simulator, StepOutcome
from jaxsaerl.envs.locomotion import POSITION_NOISE, VELOCITY_NOISE, Body, centre_of_mass
from jaxsaerl.runtime.memory import usable_cores

# Brax, fully compiled

_BLOCK = 25


def brax_environment(body: Body, pipeline: str, substeps: int | None = None) -> Any:
    """Brax's environment for `body`, used only for its physics, at the original length of step."""
    with quietly():
        from brax import envs

        env = envs.get_environment(body.name.replace("_", ""), backend=pipeline)
    # Each pipeline has a longest substep at which it is stable.
    env._n_frames = substeps or math.ceil(round(body.seconds / float(env.sys.opt.timestep), 3))
    env.sys = env.sys.tree_replace({"opt.timestep": body.seconds / env._n_frames})
    return env


def physics(env: Any) -> tuple[Callable[..., Any], Callable[[Any, jax.Array], Any]]:
    """(q, qd) to a state, and (state, action) to the state after all the substeps of one step."""
    if env.backend != "generalized":
        return env.pipeline_init, env.pipeline_step
    return Joints, lambda joints, action: jax.lax.fori_loop(
        0, env._n_frames, lambda _, last: substep(env.sys, last, action), joints
    )


def brax_simulator(body: Body, pipeline: str, substeps: int | None) -> Simulator:
    """`body` on Brax, which reports no contact forces: their cost is 0."""
    env = brax_environment(body, pipeline, substeps)
    system, (start, move) = env.sys, physics(env)

    def look(moved: Any) -> tuple[tuple[Any, jax.Array], jax.Array]:
        centre = centre_of_mass(system.mj_model, moved.q)
        return (moved, centre), body.observe(moved.q, moved.qd, centre)

    def reset(key: jax.Array) -> tuple[Any, jax.Array]:
        q_key, qd_key = jax.random.split(key)
        q = system.init_q + POSITION_NOISE * jax.random.normal(q_key, (system.q_size(),))
        qd = VELOCITY_NOISE * jax.random.normal(qd_key, (system.qd_size(),))
        with jax.default_matmul_precision("highest"):
            return look(start(q, qd))

    def step(state: tuple[Any, jax.Array], action: jax.Array) -> tuple[Any, jax.Array, StepOutcome]:
        with jax.default_matmul_precision("highest"):
            (moved, centre), seen = look(move(state[0], action))
        return (moved, centre), seen, body.outcome(state[1], centre, moved.q, jnp.zeros(()))

    # Blocks pay only by skipping episodes that have ended, and the cheetah's never do.
    return Simulator(system.act_size(), reset, step, block=_BLOCK if body.heights else 0)


# Brax's generalized pipeline, with contacts and joint limits solved as MuJoCo solves them.
#
# Brax builds MuJoCo's constraints, but then takes four gradient steps on another objective. A gait
# that runs on MuJoCo goes nowhere on the result. All but that solve is Brax's own.

# With four, 99% of the steps of a flailing ant or cheetah are those of a converged solve.
_NEWTON_STEPS = 4


class Joints(NamedTuple):
    """The whole state. Brax's own adds what follows from these, which is costly to move around."""

    q: jax.Array
    qd: jax.Array


def constraint_force(state: Any) -> jax.Array:
    """M·a − f, where a minimises ½·aᵀMa − fᵀa + Σ ½·min(0, Jᵢ·a − arefᵢ)² / Rᵢ.

    The cost is quadratic while the same rows push, so a Newton step is one linear solve.
    """
    jacobian, touching = state.con_jac, state.con_diag > 0
    stiffness = 1 / jnp.where(touching, state.con_diag, jnp.inf)

    def newton(_: jax.Array, last: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        weighted = jacobian.T * jnp.where(last[0], stiffness, 0)[None]
        acceleration = solve(
            state.mass_mx + weighted @ jacobian,
            state.qf_smooth + weighted @ state.con_aref,
            assume_a="pos",
        )
        return jacobian @ acceleration < state.con_aref, acceleration

    _, acceleration = jax.lax.fori_loop(0, _NEWTON_STEPS, newton, (touching, state.qdd))
    return state.mass_mx @ acceleration - state.qf_smooth


def substep(system: Any, joints: Joints, action: jax.Array) -> Joints:
    """One of the system's time steps, with damping integrated implicitly as in MuJoCo."""
    from brax import actuator
    from brax.generalized import dynamics, integrator, pipeline

    system = system.replace(matrix_inv_iterations=0)
    state = pipeline.init(system, *joints)
    torque = actuator.to_tau(system, action, *joints)
    state = state.replace(qf_smooth=dynamics.forward(system, state, torque))
    force = constraint_force(state)
    # The integrator's solve must wait for the force's. On a CPU, a large batch of solves holds one
    # of XLA's threads while it waits for the others, so two at once deadlock two cores.
    state = state.replace(qf_constraint=force, mass_mx=state.mass_mx + 0 * force[0])
    state = integrator.integrate(system, state)
    return Joints(state.q, state.qd)


# The cheetah and the ant on real MuJoCo, through EnvPool.
#
# EnvPool can only reset to a model's own pose, and has one scale s for the noise: U(±s) on
# positions and N(0, s²) on velocities. Two edits of the model give the original resets. The ant
# is drawn in its starting pose, which changes nothing but the softness that MuJoCo derives from
# that pose for contacts. And time is counted in a unit that makes s right for both noises, whose
# ratio is a time; that changes no motion.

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
    import envpool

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


class _MujocoPool:
    """States are [joint positions, their velocities per second, the step's contact cost]."""

    def __init__(self, body: Body, xml: str, model: Any, seeds: list[int]) -> None:
        import envpool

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

    def outcome(before: jax.Array, after: jax.Array) -> StepOutcome:
        return body.outcome(centre(before), centre(after), after[: model.nq], after[-1])

    size = jax.eval_shape(observe, np.zeros(model.nq + model.nv + 1, np.float32)).shape[0]
    return PooledSimulator(model.nu, size, partial(_MujocoPool, body, xml, model), observe, outcome)
