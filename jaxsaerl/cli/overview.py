"""The head of `--help` for one algorithm: what it is, and its common options."""

from jaxsaerl.settings.algorithms import ALGORITHMS, Config
from jaxsaerl.settings.learner import GradientSettings, OffPolicySettings, PopulationSettings
from jaxsaerl.settings.search import SearchSettings, SurrogateSettings

_LEARNER = {
    "--learning-rate X": "The learning rate at the start. It falls during the run.",
    "--num-envs N": "How many copies of the environment play at once.",
}
_POPULATION = {"--population N": "How many policies each generation tries."}
# An algorithm shows those of each group of settings that it has.
_COMMON: dict[type, dict[str, str]] = {
    Config: {
        "--env NAME": "The task, such as Pendulum-v1. See `jaxsaerl list`.",
        "--frames N": "How long to train, in environment steps, such as 100k.",
        "--out DIR": "The folder for the run. By default one under runs/.",
        "--seed N": "The random seed.",
        "--seeds A-B": "Train one run for each seed, such as 0-4.",
        "--test-every N": "Also test the policy every N frames.",
        "--hidden N ...": "The widths of the policy's layers, such as 64 64.",
    },
    OffPolicySettings: _LEARNER,
    GradientSettings: _LEARNER | {"--entropy-weight X": "How strongly exploration is rewarded."},
    PopulationSettings: _POPULATION
    | {"--population-share X": "Give evolution a fixed share of the frames, from 0 to 1."},
    SearchSettings: _POPULATION
    | {
        "--step-size X": "How far a mutation moves the weights, at the start.",
        "--search NAME": "The evolution strategy, such as snes or cma-es.",
    },
    SurrogateSettings: {"--surrogate NAME": "What predicts a policy's return, or none."},
}

_TASKS = {"--tasks NAME": "The family of tasks, such as navigation."}
_RUN = {name: _COMMON[Config][name] for name in ("--out DIR", "--seed N", "--seeds A-B")}
_BODY = {"--physics NAME": "What moves the cheetah and the ant: brax or mujoco."}
_MAML = {
    "--iterations N": "How long to train, in meta-updates, such as 100.",
    "--meta-batch N": "How many tasks each meta-update uses.",
    "--rollouts N": "How many episodes each gradient step plays.",
    "--inner-rate X": "The learning rate with which a policy adapts.",
}
_SPECIALISTS = {"--warm-start N": "Train each specialist for N iterations, from its parent."}
_FRAMES = {name: _COMMON[Config][name] for name in ("--frames N", "--test-every N")}
META = {
    "goal-search": ("a policy that adapts in about ten episodes", _FRAMES | _LEARNER),
    "maml": ("a policy that adapts in a few gradient steps", _MAML),
    "esnps": ("maml, with a specialist for each part of the goals", _MAML | _SPECIALISTS),
}


def overview(algorithm: str) -> str:
    if algorithm in META:
        about, own = META[algorithm]
        groups = [_TASKS, own, _RUN, _BODY]
    else:
        config = ALGORITHMS[algorithm].config
        about = str(config.__doc__)
        groups = [options for group, options in _COMMON.items() if issubclass(config, group)]
    rows = "".join(f"\n  {name:<22}{words}" for x in groups for name, words in x.items())
    return (
        f"{algorithm} is {about}.\n\ncommon options:{rows}\n\n"
        "Only the first two are needed. Every option follows, with its default."
    )
