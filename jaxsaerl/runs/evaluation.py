"""The public calls that use a trained policy."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.base.files import SavedPolicy, plain
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings import own
from jaxsaerl.settings.catalogue import parse_env
from jaxsaerl.settings.environment import OF_THE_NETWORK, EnvSettings
from jaxsaerl.settings.fields import check, flatten, names
from jaxsaerl.settings.run import DeviceSettings

if TYPE_CHECKING:
    from jaxsaerl.policies.trained import TrainedPolicy


def played_settings(folder: RunFolder, given: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, with its own network again, and the environment that `given` asks for."""
    known = [*names(EnvSettings), "network", "sample_actions"]
    for name in given.keys() - known:
        raise unknown("setting", name, known)
    given = own.adopt({name: value for name, value in given.items() if value is not None})
    saved = folder.read_train_config()["settings"]
    settings = own.supply(saved, {"network": given.pop("network", None)})
    if "sample_actions" in given:
        settings["sample_actions"] = check("sample_actions", bool, given.pop("sample_actions"))
    # A protocol belongs to its simulator, so another environment starts from its own defaults.
    same = "env" not in given or (own.is_own(given["env"]) and own.is_own(saved["env"]))
    if not same and not own.is_own(given["env"]):
        same = EnvSettings(env=given["env"]).canonical().env == saved["env"]
    base = {name: saved.get(name) for name in names(EnvSettings) if same}
    base |= {name: saved.get(name) for name in OF_THE_NETWORK}
    if "env" in given and not own.is_own(given["env"]) and parse_env(given["env"]).sticky_actions:
        base.pop("sticky_actions", None)  # The name implies its own.
    return settings | flatten(EnvSettings.pick(base | given).canonical())


def evaluate(
    folder: str | os.PathLike[str], *, episodes: int = 30, controller: Any = None, **options: Any
) -> dict[str, Any]:
    """Play a run's saved policy on its test episodes, which training never sees.

    Args:
        folder: The run's folder. It may still be training.
        episodes: How many. With the run's `test_episodes`, the mean is its `test_return`.
        controller: A function from one raw observation to an action, to play in its place. It is
            also given `action_mask` if it has a parameter of that name.
        **options: Another protocol, such as `sticky_actions=0.25` or `max_episode_frames=1000`;
            another `env` with the same spaces; your own `env` or `network` again;
            `sample_actions`; `device`.

    Returns:
        Each episode's `returns` and `frames`, the count that `failed` (their return is None), and
        the `mean` and `std` of the rest. `info` has the mean `last` value and `sum` of each number
        that the environment's steps report, over the `episodes` that gave it.
    """
    episodes, run = check("episodes", int, episodes), RunFolder(folder)
    devices = DeviceSettings(device=options.pop("device", None))
    settings = played_settings(run, options)
    function = None if controller is None else own.function("controller", controller)
    if function and options.get("sample_actions"):
        raise InputError("a controller chooses its own actions. Leave out --sample-actions.")

    from jaxsaerl.policies.baselines import Controller
    from jaxsaerl.runs.saved import opened, without_policy
    from jaxsaerl.runtime import hardware

    opening = without_policy(settings) if function else opened(run, settings)
    with hardware.using(devices), opening as saved:
        actor: Any = Controller(function, saved.policy.env) if function else saved.policy
        with saved.player(actor, episodes, info=True) as play:
            played = play(saved.vector[None])
    # It is also asked about episodes that have ended, where a fault does no harm.
    if function and actor.fault and np.isnan(played.returns).any():
        raise InputError(f"the controller failed: {actor.fault}")
    returns = played.returns[0].astype(float)
    frames, mean = played.steps[0] * saved.policy.env.frames_per_step, mean_of_known(returns)
    spread = mean_of_known((returns - mean) ** 2) ** 0.5
    failed = np.isnan(returns).sum()
    result = {"mean": mean, "std": spread, "failed": failed, "returns": returns, "frames": frames}
    return plain(result | {"info": played.info_means()})


def read_trained(path: str | os.PathLike[str]) -> tuple[Path, SavedPolicy]:
    """The file and the content of a policy that is ready to act."""
    run = RunFolder(path)
    if run.path.is_file():
        run.policy = run.path
    else:
        run.read_train_config()
    saved = run.read_policy()
    if "spaces" not in saved.description:
        raise InputError(f"{run.policy} holds models that must adapt first. Use `jaxsaerl.adapt`.")
    return run.policy, saved


def load_policy(path: str | os.PathLike[str], *, network: Any = None) -> "TrainedPolicy":
    """A trained policy as a function from one raw observation to its action.

    It needs no simulator, and runs no code from the files.

    Args:
        path: A run's folder, or a copy of its policy.npz.
        network: Your own Flax module again, if the run had one.
    """
    _, saved = read_trained(path)

    from jaxsaerl.policies.trained import TrainedPolicy

    return TrainedPolicy(
        saved._replace(description=own.supply(saved.description, {"network": network}))
    )
