"""The head of `train ALGORITHM --help`: what the algorithm is, and its common options."""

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


def overview(algorithm: str) -> str:
    config = ALGORITHMS[algorithm].config
    groups = (options for group, options in _COMMON.items() if issubclass(config, group))
    rows = "".join(f"\n  {name:<22}{words}" for x in groups for name, words in x.items())
    return (
        f"{algorithm} is {config.__doc__}.\n\ncommon options:{rows}\n\n"
        "Only --env and --frames are needed. Every option follows, with its default."
    )
