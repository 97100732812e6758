"""The user's own controllers, played from the starts of a run's test."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsaerl.base.errors import InputError
from jaxsaerl.reports.baselines import CONSTANT, RANDOM, Baseline, Baselines
from jaxsaerl.reports.grouping import Results
from jaxsaerl.reports.statistics import mean
from jaxsaerl.runs.evaluation import evaluate
from jaxsaerl.settings.own import is_own


def with_controllers(
    baselines: Baselines, results: Results, controllers: Any, env: Any
) -> Baselines:
    """`env` is the user's own environment again, if the runs have one."""
    if not isinstance(controllers, Mapping) or {RANDOM, CONSTANT} & controllers.keys():
        raise InputError("controllers must be a dictionary from labels of your own to functions.")
    if results.is_meta or not results.runs:
        return baselines
    run, found = results.runs[0], dict(baselines.found)
    for label, controller in controllers.items():
        episodes = run.settings["test_episodes"]
        own = env if is_own(results.env) else None
        played = evaluate(run.entry.path, episodes=episodes, controller=controller, env=own)
        returns = [value for value in played["returns"] if value is not None]
        source = f"your controller, {len(returns)} episodes"
        info = {
            f"{name}/{kind}": value
            for name, kinds in played["info"].items()
            for kind, value in kinds.items()
            if value is not None
        }
        found[str(label)] = Baseline(mean(returns), source, float(np.mean(played["frames"])), info)
    return baselines._replace(found=found)
