"""The runs of docs/results.md: arguments of `meta_train`, and of each `meta_test`."""

from typing import Any, NamedTuple


class Run(NamedTuple):
    training: dict[str, Any]
    tests: dict[str, dict[str, Any]]


def _tests(labels: dict[str, dict[str, Any]], **shared: Any) -> dict[str, dict[str, Any]]:
    return {label: settings | shared for label, settings in labels.items()}


MAML: dict[str, dict[str, Any]] = {"maml": {}}
WITH_SPECIALISTS = {
    "esnps": {"method": "esnps"},
    "esnps-simple": {"method": "esnps-simple"},
    "esnps-difference": {"method": "esnps", "noise": "difference"},
    "best-specialist": {"method": "best-specialist"},
}
PSNE = {"psne": {"method": "psne"}}
MAML_LONG = {"maml-long": {"method": "maml-long"}}

_NAVIGATION = {"tasks": "navigation", "meta_batch": 20}
_CHEETAH = {"tasks": "cheetah-direction", "physics": "mujoco", "meta_batch": 10, "max_kl": 0.03}
_FAST_ANT = {"hide_position": True, "gae_lambda": 0.9, "substeps": 2}
# A method of ESNPS's size plays half a million steps on each task.
_CHEETAH_TASKS = 8


def _brax(tasks: str, iterations: int, **settings: Any) -> Run:
    training = {"algorithm": "maml", "tasks": tasks, "iterations": iterations, "meta_batch": 10}
    return Run(training | {"rollouts": 20} | settings, {"maml": {"steps": 3}})


RUNS = {
    **{
        f"navigation-{seed}": Run(
            {"algorithm": "maml", **_NAVIGATION, "iterations": 100, "seed": seed},
            MAML | {"maml-halved": {"later_rate": 0.25}},
        )
        for seed in range(3)
    },
    "cheetah-direction": _brax("cheetah-direction", 40, max_kl=0.03),
    "cheetah-velocity": _brax("cheetah-velocity", 20, max_kl=0.03, start_from="cheetah-direction"),
    # Plain TRPO on forward goals alone. An ant that MAML trained runs too slowly to start from.
    "ant-gait": Run(
        {"algorithm": "maml", "tasks": "ant-direction", "goal_low": 2.0, "inner_steps": 0}
        | {"iterations": 100, "meta_batch": 1, "rollouts": 50, "max_kl": 0.04, "initial_std": 0.5}
        | {"fisher_fraction": 0.3, **_FAST_ANT},
        {},
    ),
    "ant-velocity": Run(
        {"algorithm": "maml", "tasks": "ant-velocity", "iterations": 130, "meta_batch": 5}
        | {"rollouts": 20, "stratified": True, "inner_rate": 0.05, "max_kl": 0.05}
        | {"fisher_fraction": 0.4, "start_from": "ant-gait", **_FAST_ANT},
        {"maml": {"steps": 3}, "maml-on-mujoco": {"steps": 1, "physics": "mujoco"}},
    ),
    "navigation-cold": Run(
        {"algorithm": "esnps", **_NAVIGATION, "iterations": 30},
        _tests(MAML | WITH_SPECIALISTS | PSNE | MAML_LONG, rollouts=20),
    ),
    "navigation-warm": Run(
        {"algorithm": "esnps", **_NAVIGATION, "iterations": 30 + 3 * 5, "warm_start": 5},
        _tests(MAML | WITH_SPECIALISTS, rollouts=20),
    ),
    "cheetah-mujoco": Run(
        {"algorithm": "maml", **_CHEETAH, "iterations": 50},
        {"maml": {"steps": 3}, "maml-on-brax": {"steps": 1, "physics": "brax"}}
        | _tests({"maml-short": {}} | MAML_LONG, test_tasks=_CHEETAH_TASKS),
    ),
    "cheetah-warm": Run(
        {"algorithm": "esnps", **_CHEETAH, "iterations": 3 * 6, "warm_start": 6}
        | {"start_from": "cheetah-mujoco"},
        _tests(MAML | WITH_SPECIALISTS | PSNE, test_tasks=_CHEETAH_TASKS),
    ),
}
