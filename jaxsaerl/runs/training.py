"""The public calls that begin a run. They check all that they can before JAX is imported."""

import os
from collections.abc import Iterable
from typing import Any

from jaxsaerl.base.errors import InputError
from jaxsaerl.runs import launch
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.launch import Callback, Launch, Place
from jaxsaerl.settings import algorithms, goal_search, meta, own
from jaxsaerl.settings.environment import OF_THE_NETWORK, PolicySettings
from jaxsaerl.settings.fields import check, flag, flatten
from jaxsaerl.settings.run import RunSettings

# How a policy acts may change from one run to the next. The rest must fit its arrays.
_NOT_INHERITED = ("sample_actions", "precision")
_OF_A_BODY = ("hidden", "hide_position", "velocity_scale")


def with_source(
    algorithm: str, given: dict[str, Any], out: Place | None = None, planned: Any = None
) -> dict[str, Any]:
    """`given`, with `start_from` as an absolute path, and the settings of that run's network.
    `planned` stands for the config.json of a source that may not have begun."""
    if not isinstance(given.get("start_from"), str | os.PathLike):
        return given
    source = RunFolder(RunFolder(given["start_from"]).path.absolute())
    given = given | {"start_from": str(source.path)}
    # A run that has begun no longer needs its source.
    begun = out is not None and RunFolder(out).holds_run()
    holder = RunFolder(out) if out and begun else source
    if algorithm in meta.ALGORITHMS:
        saved = planned or (holder.read_config() if holder.holds_run() else {})
        inherits = begun or saved.get("algorithm") == goal_search.NAME
        before = saved["settings"] if inherits else {}
        return {name: before[name] for name in _OF_A_BODY if name in before} | given
    config = planned or holder.read_config()
    if config["kind"] == "meta":
        raise InputError(f"{source.path} was meta-trained. Start from a run of `jaxsaerl train`.")
    inherited = flatten(PolicySettings.pick(config["settings"]))
    if own.is_own(inherited["network"]):
        inherited = own.supply(inherited, {"network": given.pop("network", None)})
    given = {name: config["settings"].get(name) for name in OF_THE_NETWORK} | given
    for name, value in inherited.items():
        wanted = flatten(PolicySettings.pick(given))[name] if name in given else None
        if name not in _NOT_INHERITED and wanted not in (None, value):
            raise InputError(f"--start-from brings {flag(name)} {value}. Leave that option out.")
    return given | {k: v for k, v in inherited.items() if k not in _NOT_INHERITED}


def _refuse_both(seeds: Any, settings: dict[str, Any]) -> None:
    if seeds is not None and "seed" in settings:
        raise InputError("--seed and --seeds cannot go together. Give one of them.")


def train(
    algorithm: Any,
    *,
    env: Any,
    frames: int | float | str,
    out: Place | None = None,
    resume_if_exists: bool = False,
    seeds: str | Iterable[int] | None = None,
    callback: Callback | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train a policy, and write the run to a folder.

    Args:
        algorithm: "saerl"; its learners "sac" and "dqn"; "pe-saerl" and its presets
            "pe-fcps-ncs", "ncs" and "ces"; "ppo" or "a3c". Or your own: a subclass of `Algorithm`,
            or a factory like those of `jaxsaerl.algorithms`.
        env: A name such as "atari:Freeway", a gymnax or Brax environment, a function that makes a
            Gymnasium one, or what `make_env` gives.
        frames: The budget, such as 10_000_000 or "10M".
        out: The run's folder; by default runs/ALGORITHM-ENV-seedS. No run is ever overwritten.
        resume_if_exists: Continue the run in `out`, if there is one with these settings.
        seeds: Such as "0-31" or range(32). Each gets the folder `out`/seedS.
        callback: Called with each line of metrics.jsonl, as a dictionary that also has `seed`.
        **settings: Any option of `jaxsaerl train --help`, with underscores for hyphens. `network`,
            `optimizer`, `embedding` and `surrogate` may be your own objects.

    Returns:
        The content of summary.json, and `folder`. With `seeds`: `folder`, and those as `runs`.

    Raises:
        InputError: The input is wrong. Nothing has been written.
        RunError: The run cannot go on. It can be resumed once the cause is fixed.
    """
    how = Launch.take(settings, callback)
    _refuse_both(seeds, settings)
    algorithm = own.algorithm(algorithm)
    given = own.adopt(algorithms.with_env({"env": env, "frames": frames, **settings}))
    given = with_source(algorithm, given, out)
    if own.is_own(algorithm):  # It checks the rest itself.
        values: dict[str, Any] = given | {"seed": RunSettings.pick(given).seed}
    else:
        values = algorithms.checked(algorithm, given)
    return launch.start(algorithm, values, values["env"], out, seeds, resume_if_exists, how)


def meta_train(
    algorithm: str,
    tasks: Any,
    iterations: int | None = None,
    *,
    out: Place | None = None,
    resume_if_exists: bool = False,
    seeds: str | Iterable[int] | None = None,
    callback: Callback | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Meta-train on a family of tasks, and write the run to a folder.

    Args:
        algorithm: "goal-search" trains one policy that takes the goal, for so many `frames`. "maml"
            trains one model, and "esnps" one more for each part of the goals.
        tasks: A built-in family's name, or your own `TaskFamily`.
        iterations: The number of meta-updates of maml and esnps.
        out: The run's folder. By default runs/ALGORITHM-FAMILY-seedS.
        resume_if_exists: Continue the run that the same call began in `out`, if there is one.
        seeds: As in `train`.
        callback: As in `train`.
        **settings: Any option of `jaxsaerl meta-train`, such as `meta_batch=20`.

    Returns:
        As `train`.
    """
    how = Launch.take(settings, callback)
    algorithm = check("algorithm", meta.MetaAlgorithm, algorithm)
    _refuse_both(seeds, settings)
    settings |= {} if iterations is None else {"iterations": iterations}
    given = with_source(algorithm, own.adopt({"tasks": tasks, **settings}), out)
    if algorithm == goal_search.NAME:
        values = goal_search.checked(given)
        return launch.start(algorithm, values, values["tasks"], out, seeds, resume_if_exists, how)
    run, family, *_ = meta.checked(algorithm, given)
    given |= {"seed": run.seed}
    return launch.start(algorithm, given, family.tasks, out, seeds, resume_if_exists, how)
