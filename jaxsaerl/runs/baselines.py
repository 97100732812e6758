"""The scores of play that sees nothing: random actions, and each constant one."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxsaerl.envs.base import Discrete
from jaxsaerl.policies.blind import ConstantActor, RandomActor
from jaxsaerl.runs import files
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.saved import opened
from jaxsaerl.settings import own

# On Atari most constant actions stall for 100,000 frames, so a short trial picks the one to test.
_TRIAL_EPISODES, _TRIAL_STALL_STEPS = 4, 1000


def measure(path: str | os.PathLike[str], parts: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Play them from the starts of a run's test, and write floors.json in its folder."""
    folder = RunFolder(path)
    settings = own.supply(folder.read_train_config()["settings"], parts or {})
    episodes = settings["test_episodes"]
    with opened(folder, settings) as run:
        space, per_step = run.policy.env.actions, run.policy.env.frames_per_step
        if isinstance(space, Discrete):
            actions = np.arange(space.size)
        else:  # All at their least, their middle and their most.
            actions = space.from_unit(np.array([[-1], [0], [1]], np.float32))
        if run.policy.env.screen:
            trials = run.play(ConstantActor(), actions, _TRIAL_EPISODES, _TRIAL_STALL_STEPS)
            actions = actions[None, np.argmax([trial.returns.mean() for trial in trials])]
        (random,) = run.play(RandomActor(space), [jax.random.key(settings["seed"])], episodes)
        held = run.play(ConstantActor(), actions, episodes)
    constant = [
        {"action": a, "returns": x.returns[0], "frames": x.steps[0] * per_step}
        for a, x in zip(actions, held, strict=True)
    ]
    content = {
        "episodes": episodes,
        "random": random.returns[0],
        "random_frames": random.steps[0] * per_step,
        "constant": constant,
    }
    files.write_json(folder.floors, {"format_version": files.FORMAT_VERSION, **content})
    return files.plain(content)
