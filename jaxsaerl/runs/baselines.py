"""The scores of play that sees nothing: random actions, and the best constant one."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxsaerl.base import files
from jaxsaerl.envs.base import Box, Discrete
from jaxsaerl.policies.baselines import ConstantActor, RandomActor
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.saved import Opened, without_policy
from jaxsaerl.settings import own

# Short trials pick the actions that get a whole test. On Atari most would stall for 100,000 frames.
_TRIAL_EPISODES, _TRIAL_STALL_STEPS = 4, 1000
# The search in a Box: its rounds, its actions a round, and how its range narrows.
_ROUNDS, _ACTIONS, _NARROWING = 6, 12, 0.5


def _best_in_box(
    run: Opened, space: Box, first: np.ndarray, action: Callable = np.asarray
) -> np.ndarray:
    """The best of the `first` actions, and of a search that narrows around the best so far."""
    random, tried = np.random.default_rng(0), space.to_unit(first)
    with run.player(ConstantActor(run.policy.env), _TRIAL_EPISODES, members=_ACTIONS) as play:
        centre = np.zeros(space.size)
        for number in range(_ROUNDS):
            # A Latin hypercube, so that each dimension is covered evenly.
            cells = random.permuted(np.indices((_ACTIONS - len(tried), space.size))[0], axis=0)
            spread = 2 * (cells + random.random(cells.shape)) / len(cells) - 1
            tried = np.concatenate([tried, centre + _NARROWING**number * spread], dtype="f")
            returns = play(action(space.from_unit(tried))).returns.mean(axis=1)
            centre = tried[np.nan_to_num(returns, nan=-np.inf).argmax()].clip(-1, 1)
            tried = centre[None]
    return space.from_unit(tried)


def _whole(numbers: np.ndarray) -> np.ndarray:
    return np.rint(numbers).astype(np.int32)


def _constant_actions(run: Opened) -> np.ndarray:
    space = run.policy.env.actions
    if not isinstance(space, Discrete):
        simple = space.from_unit(np.array([[-1], [0], [1]], np.float32))
        return np.concatenate([simple, _best_in_box(run, space, simple)])
    if space.branches:  # Too many to try, so each branch is searched as a number and rounded.
        top = np.array(space.branches) - 1
        box = Box.of(-0.49, top + 0.49, top.shape)
        simple = np.array([0 * top, top // 2, top], np.float32)
        return _whole(np.concatenate([simple, _best_in_box(run, box, simple, _whole)]))
    actions = np.arange(space.size)
    if not run.policy.env.screen:
        return actions
    with run.player(
        ConstantActor(run.policy.env), _TRIAL_EPISODES, stall_steps=_TRIAL_STALL_STEPS
    ) as play:
        return np.argmax([play(one).returns.mean() for one in actions[:, None]], keepdims=True)


def measure(path: str | os.PathLike[str], parts: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Play them from the starts of a run's test, and write floors.json in its folder."""
    folder = RunFolder(path)
    settings = own.supply(folder.read_train_config()["settings"], parts or {})
    episodes = settings["test_episodes"]
    with without_policy(settings) as run:
        env, actions = run.policy.env, _constant_actions(run)
        with run.player(RandomActor(env), episodes) as play:
            random = play(jax.random.key(settings["seed"])[None])
        with run.player(ConstantActor(env), episodes) as play:
            held = [play(action[None]) for action in actions]
    content = {
        "episodes": episodes,
        "random": random.returns[0],
        "random_frames": random.steps[0] * env.frames_per_step,
        "constant": [
            {"action": action, "returns": x.returns[0], "frames": x.steps[0] * env.frames_per_step}
            for action, x in zip(actions, held, strict=True)
        ],
    }
    files.write_json(folder.floors, {"format_version": files.FORMAT_VERSION, **content})
    return files.plain(content)
