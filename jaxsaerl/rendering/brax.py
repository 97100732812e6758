"""Brax's bodies, from the joint positions in their states."""

from importlib import util
from pathlib import Path
from typing import Any

from jaxsaerl.envs.base import Environment
from jaxsaerl.rendering.bodies import body_scene, load_model
from jaxsaerl.rendering.film import View


def brax_model(name: str) -> Any:
    """The MuJoCo model of one of Brax's environments, which is far quicker to load than that."""
    package = util.find_spec("brax")
    assert package and package.origin
    file = name.replace("halfcheetah", "half_cheetah")
    return load_model(Path(package.origin).parent / "envs" / "assets" / f"{file}.xml")


def brax_view(env: Environment, model: Any) -> View:
    return View(
        1 / env.protocol["step_duration"],
        lambda episode: body_scene(model, episode.observations),
        read=lambda state: state.pipeline_state.q,
    )
