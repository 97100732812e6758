"""Short runs of every algorithm, whose numbers no refactoring may change.

`python tests/reference_runs.py NAME...` records them again, for an algorithm that is meant to
change.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from folders import metrics

import jaxsaerl

RECORDED = Path(__file__).with_suffix(".json")
_SMALL = {"hidden": [8], "max_episode_frames": 25, "test_episodes": 2}
_PENDULUM, _HOPPER = {"env": "Pendulum-v1", **_SMALL}, {"env": "mujoco:Hopper-v4", **_SMALL}
_GRADIENT = {"frames": 2000, "num_envs": 4, "segment": 32}
_NAVIGATION = {
    "tasks": "navigation",
    "iterations": 2,
    "meta_batch": 2,
    "rollouts": 4,
    "hidden": [8],
}
RUNS = {
    "pe-fcps-ncs": ("pe-fcps-ncs", _PENDULUM | {"frames": 2700, "phase": 3}),
    "pe-fcps-ncs-literal": ("pe-fcps-ncs", _HOPPER | {"frames": 1200, "decoding": "literal"}),
    "ncs": ("ncs", _HOPPER | {"frames": 1500}),
    "ces": ("ces", _PENDULUM | {"frames": 1600, "population": 16}),
    "saerl": ("pe-saerl", _PENDULUM | {"frames": 600, "critic_updates": 0.1, "twin_critics": True}),
    "saerl-discrete": ("pe-saerl", _SMALL | {"env": "CartPole-v1", "frames": 300, "n_step": 3}),
    "ppo": ("ppo", _PENDULUM | _GRADIENT | {"epochs": 2, "minibatches": 2}),
    "ppo-pooled": ("ppo", _HOPPER | _GRADIENT | {"epochs": 2, "minibatches": 2}),
    "a3c": ("a3c", _SMALL | _GRADIENT | {"env": "CartPole-v1"}),
    # More conjugate gradients on so small a batch amplify rounding, which differs between CPUs.
    "esnps": ("esnps", _NAVIGATION | {"depth": 1, "cg_iterations": 2}),
}


def measure(name, out):
    algorithm, settings = RUNS[name]
    train = jaxsaerl.meta_train if "tasks" in settings else jaxsaerl.train
    summary, lines = train(algorithm, **settings, out=out), metrics(Path(out))
    with np.load(Path(out, "policy.npz")) as saved:
        arrays = [saved[key].ravel() for key in sorted(saved) if "kernel" in key]
    return {
        "metrics": sorted(lines[-1]),
        "frames": [line["frames"] for line in lines],
        "returns": [line["return_mean"] for line in lines],
        "test_return": summary["test_return"],
        "weights": [round(float(x), 6) for array in arrays for x in array[:8]],
    }


if __name__ == "__main__":
    recorded = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    for name in sys.argv[1:] or RUNS:
        with tempfile.TemporaryDirectory() as out:
            recorded[name] = measure(name, out)
    rows = (f" {json.dumps(name)}: {json.dumps(run)}" for name, run in recorded.items())
    RECORDED.write_text("{\n" + ",\n".join(rows) + "\n}\n")
