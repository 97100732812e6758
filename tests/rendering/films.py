"""Runs that were never trained, and what tests read from a film."""

from contextlib import closing

import numpy as np
from PIL import Image, ImageSequence

from jaxsaerl.base import files
from jaxsaerl.envs.load import load
from jaxsaerl.policies.module import make_policy
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.settings import own
from jaxsaerl.settings.environment import EnvSettings, PolicySettings
from jaxsaerl.settings.fields import flatten


def untrained(folder, env, frames, network=None, **protocol):
    """A run's folder with a small random policy, which takes no compiling to make."""
    settings = EnvSettings(**own.adopt({"env": env}), max_episode_frames=frames, **protocol)
    with closing(load(settings)) as loaded:
        policy = make_policy(PolicySettings(network=network, hidden=(4,)), loaded)
    vector = np.random.default_rng(0).normal(0, 0.5, policy.size).astype(np.float32)
    folder.mkdir(exist_ok=True)
    run, saved = RunFolder(folder), flatten(settings.canonical(), policy.settings) | {"seed": 5}
    run.write_policy(policy.save(vector, policy.blank_context()))
    config = {"kind": "evolution", "algorithm": "ncs", "settings": saved, "versions": {}}
    files.write_json(run.config, {"format_version": 1, **config})
    return folder


def pictures(path):
    with Image.open(path) as gif:
        return [np.asarray(picture.convert("RGB")) for picture in ImageSequence.Iterator(gif)]


def seconds(path):
    with Image.open(path) as gif:
        return sum(picture.info["duration"] for picture in ImageSequence.Iterator(gif)) / 1000


def middle(picture, colour):
    """The mean (column, row) of the pixels of about this colour."""
    rows, columns = np.nonzero(abs(np.asarray(picture, int) - colour).max(axis=2) < 12)
    return np.array([columns.mean(), rows.mean()])
