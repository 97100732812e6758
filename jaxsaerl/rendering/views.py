"""Which picture suits an environment. A simulator is imported only for its own."""

from jaxsaerl.envs.base import Environment, PooledEnvironment
from jaxsaerl.rendering import classic, plain
from jaxsaerl.rendering.film import View
from jaxsaerl.settings import own
from jaxsaerl.settings.catalogue import EnvName, parse_env


def view_of(name: str, env: Environment) -> View:
    simulator, task, _, arguments, _ = EnvName("", "") if own.is_own(name) else parse_env(name)
    if simulator in ("gymnax", "gymnasium", "envpool") and task in classic.VIEWS:
        return classic.VIEWS[task]
    if env.screen or simulator == "mujoco":
        from jaxsaerl.rendering.envpool import atari_view, mujoco_view

        return atari_view(env) if env.screen else mujoco_view(env, arguments)
    if simulator == "envpool":
        return plain.VIEW
    if isinstance(env, PooledEnvironment):
        from jaxsaerl.rendering.gymnasium import gymnasium_view

        return gymnasium_view(name, env)
    if "step_duration" in env.protocol:
        from jaxsaerl.rendering.brax import brax_model, brax_view

        if not own.is_own(name):
            return brax_view(env, brax_model(task))
        model = getattr(getattr(own.part("env", name), "sys", None), "mj_model", None)
        if model is not None and len(env.observation_shape) == 1:
            return brax_view(env, model)
    return plain.VIEW
