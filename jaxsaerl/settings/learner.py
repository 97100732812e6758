"""Settings of the learners, `saerl`'s population, PPO and A3C, and their standard values."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from jaxsaerl.base.errors import InputError
from jaxsaerl.settings.fields import AUTO, Count, Range, Settings

# Longer returns bias the values, but carry the news of a fall back sooner.
N_STEP_WITH_TERMINATIONS = 3
_ANY_CRITIC = {"target_rate": 0.02, "envs_a_batch": 32, "replay_size": 100_000, "batch_size": 64}
_LEARNER = _ANY_CRITIC | {"activation": "relu", "learning_rate": 1e-3, "random_frames": 5000}
_LEARNER |= {"recency": 2.0}
_SAC = _LEARNER | {"hidden": [128, 128], "layer_norm": False, "num_envs": 2, "replay_size": 250_000}
_SAC |= {"critic_hidden": [128, 128], "critic_norm": "batch", "twin_critics": True}
_SAC |= {"critic_updates": 3.0, "actor_delay": 3, "n_step": 0, "envs_a_batch": 16}
_DQN = _LEARNER | {"layer_norm": True, "num_envs": 16, "critic_updates": 1 / 16, "n_step": 3}
_SURROGATE = _ANY_CRITIC | {"critic_norm": "layer", "twin_critics": False}
STANDARD: dict[str, dict[str, dict[str, Any]]] = {
    "sac": {
        "vector": _SAC,
        "image": _SAC | {"critic_updates": 0.25, "actor_delay": 2},
        # With no falls to fear, one critic will do, and its optimism explores. Actions differ
        # little over so short a step, and the noise of batch statistics would hide that.
        "control": _SAC
        | {"critic_norm": "layer", "twin_critics": False, "target_rate": 0.05, "n_step": 2}
        | {"critic_updates": 4.0, "actor_delay": 2, "learning_rate": 3e-3},
    },
    "dqn": {
        "vector": _DQN
        | {"hidden": [128, 128], "num_envs": 4, "critic_updates": 0.5, "random_frames": 1000},
        "image": _DQN | {"hidden": [64]},
        # With so few updates, long returns are what carries a reward back to its cause.
        # A game repeats itself, so a greedy policy can be stuck where one that explores is not.
        "atari": _DQN
        | {"batch_size": 32, "random_frames": 8000, "learning_rate": 3e-4, "n_step": 20}
        | {"recency": 1.0, "validation_episodes": 10},
    },
    # The critic as a surrogate.
    "pe-saerl": {
        "vector": _SURROGATE | {"critic_hidden": [64, 64]},
        "image": _SURROGATE | {"critic_hidden": [64], "batch_size": 32},
        "atari": _SURROGATE | {"critic_hidden": [256], "batch_size": 32},
    },
}


@dataclass(frozen=True, kw_only=True)
class CriticSettings(Settings):
    """How the critic learns. Open defaults follow the observations: see docs/sac-and-dqn.md."""

    critic_updates: float = AUTO
    """Updates for each action played. In pe-saerl this is the first rate, which then falls."""
    batch_size: Annotated[int, Range(2, 2**20)] = AUTO
    """Transitions in an update. It grows by as many again for every --envs-a-batch in play."""
    envs_a_batch: int = AUTO
    """Beyond this many environments or episodes at once, more data makes the batches larger and not
    the updates more. By default 32, and 16 for sac's learner."""
    discount: Annotated[float, Range(0, 0.9999)] = 0.99
    """Of future rewards."""
    n_step: Annotated[int, Range(0, 100)] | None = 5
    """Real rewards in a target before the critic's own estimate. 0 takes 1, and 3 while the replay
    buffer holds a termination. The learners' defaults are in docs/sac-and-dqn.md."""
    target_rate: Annotated[float, Range(1e-6, 1)] = AUTO
    """The share of its gap that a target network closes at each update. Usually 0.02."""
    replay_size: Annotated[int, Range(1024, 2**30)] = AUTO
    """Steps that the replay buffer holds. By default 100,000, and 250,000 for sac's learner."""


@dataclass(frozen=True, kw_only=True)
class CriticNetworkSettings(Settings):
    """The critic's network."""

    critic_hidden: tuple[int, ...] | None = None
    """Widths of its dense layers."""
    critic_norm: Literal["layer", "batch"] = AUTO
    """Their normalisation. With batch there is no target network, as in CrossQ. By default
    layer, but batch for sac's learner outside DeepMind Control."""
    twin_critics: bool = AUTO
    """Take the lesser of two critics' targets. On by default for sac's learner
    outside DeepMind Control."""


@dataclass(frozen=True, kw_only=True)
class RlActorSettings(Settings):
    """The policy that the critic values and trains, beside a population."""

    target_noise: Annotated[float, Range(0, 1)] = 0.2
    """Continuous actions: the deviation of the noise on a target's action, which smooths values."""
    actor_rate: float | None = None
    """Adam's rate for an RL actor that follows the gradient. By default 0.003 for an mlp, and less
    for convolutions."""


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(Settings):
    """The learner's play. Open defaults follow the observations: see docs/sac-and-dqn.md."""

    num_envs: int = AUTO
    """Environments in play at once."""
    learning_rate: float = AUTO
    """Adam's, at first. It falls along a cosine over the schedule, to a tenth."""
    optimizer: str | None = None
    """An Optax transformation with a rate of its own, such as 'optax:adamw(3e-4)'."""
    random_frames: Count = AUTO
    """Frames of random play before the first update. By default at most a tenth of the schedule.
    Random play also goes on until the first reward."""
    recency: Annotated[float, Range(1, 10)] = AUTO
    """1 replays all stored steps alike, which is the default on Atari. Elsewhere it is 2, and half
    of a batch is from the newest quarter."""
    reward_model: bool = True
    """Where episodes are paid only at their ends, learn from rewards that are fitted to them."""


@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(Settings):
    """sac's actor."""

    actor_delay: Annotated[int, Range(1, 100)] = AUTO
    """The critics' updates for each of the actor's."""
    target_entropy: Annotated[float, Range(-100, 0.69)] = -0.5
    """For each dimension of the actions. The temperature is tuned to hold it."""


@dataclass(frozen=True, kw_only=True)
class QLearnerSettings(Settings):
    """dqn's exploration."""

    final_epsilon: Annotated[float, Range(0, 1)] = 0.02
    """The chance of a random action in training, once it has fallen from 1."""
    exploration_fraction: Annotated[float, Range(1e-9, 1)] = 0.2
    """The share of the schedule over which it falls."""


ATARI_STALL_FRAMES = 3000
# A larger population is meant for an accelerator, which the learner should fill too.
_LARGE, _MEMBERS_AN_ENV = 64, 4


@dataclass(frozen=True, kw_only=True)
class PopulationSettings(Settings):
    """saerl's population."""

    population: Annotated[int, Range(2, 2**24)] = AUTO
    """The best parent and its new children, which take turns to play. By default 6."""
    population_share: Annotated[float, Range(0, 1)] | None = None
    """Fix the population's share of the frames. By default it follows the returns."""
    inject_actor: bool = AUTO
    """Restart the population from the learner's policy whenever that improves and leads. On by
    default for pictures, whose features must be learnt."""
    share_replay: bool = True
    """Put the population's steps into the learner's replay buffer."""
    code_size: int = 32
    """The most directions in which a member's last layer can differ from the others'."""
    probes: int = 512
    """Stored states to which those directions are fitted, and on which the critic scores."""
    candidates: Annotated[int, Range(1, 100_000)] = AUTO
    """Children that the critic scores for each one that plays. By default 4."""
    trust: bool = True
    """Draw fewer candidates when real returns do not bear out the critic's ranking."""


def standard_population(given: Any, pictures: bool, atari: bool) -> dict[str, Any]:
    population = given.population or max(6, (given.num_envs or 0) // _MEMBERS_AN_ENV)
    return {
        "population": population,
        "num_envs": population // _MEMBERS_AN_ENV if population > _LARGE else None,
        "candidates": 4,
        "episodes": 3,
        "inject_actor": pictures,
        "stall_frames": ATARI_STALL_FRAMES * atari,
    }


Weight = Annotated[float, Range(0, 1e6)]

_COMMON = {"discount": 0.99, "value_weight": 0.5, "entropy_weight": 0.01}
_PPO = _COMMON | {"gae_lambda": 0.95, "max_gradient_norm": 0.5, "clip_range": 0.2}
_PPO |= {"num_envs": 8, "segment": 128, "epochs": 4, "minibatches": 4}
_A3C = _COMMON | {"gae_lambda": 1.0, "max_gradient_norm": 40.0, "num_envs": 16, "segment": 5}
# By kind of environment. docs/ppo-and-a3c.md says where they come from.
_STANDARD: dict[str, dict[str, dict[str, Any]]] = {
    "ppo": {
        "atari": _PPO | {"learning_rate": 2.5e-4, "clip_range": 0.1},
        "image": _PPO | {"learning_rate": 2.5e-3, "minibatches": 8},
        "vector": _PPO | {"learning_rate": 1e-3},
        "continuous": _PPO
        | {"learning_rate": 3e-4, "segment": 256, "epochs": 10, "minibatches": 32}
        | {"entropy_weight": 0.0},
    },
    "a3c": {
        "atari": _A3C | {"learning_rate": 7e-4},
        "image": _A3C | {"learning_rate": 4e-3, "segment": 20},
        "vector": _A3C | {"learning_rate": 2e-3, "segment": 20},
        "continuous": _A3C | {"learning_rate": 7e-4, "segment": 20, "entropy_weight": 1e-4},
    },
}


@dataclass(frozen=True, kw_only=True)
class GradientSettings(Settings):
    """PPO and A3C. Defaults follow the kind of environment: see docs/ppo-and-a3c.md."""

    num_envs: int = AUTO
    """Environments in play at once. In A3C each has an actor-learner of its own."""
    segment: int = AUTO
    """Steps of each environment between updates."""
    learning_rate: float = AUTO
    """At first. It falls linearly over the schedule, to a hundredth."""
    optimizer: str | None = None
    """An Optax transformation with a rate of its own, such as 'optax:adamw(3e-4)'."""
    discount: Annotated[float, Range(0, 1)] = AUTO
    """Of future rewards."""
    gae_lambda: Annotated[float, Range(0, 1)] = AUTO
    """The λ of generalised advantage estimation."""
    entropy_weight: Weight = AUTO
    """Of the bonus for undecided actions."""
    value_weight: Weight = AUTO
    """Of the values' squared error, which is halved first."""
    max_gradient_norm: float = AUTO
    """A longer gradient is shortened to this."""

    def resolved(self, algorithm: str, kind: str) -> Self:
        return self.filled(_STANDARD[algorithm][kind])


@dataclass(frozen=True, kw_only=True)
class PpoSettings(GradientSettings):
    """PPO and A3C. Defaults follow the kind of environment: see docs/ppo-and-a3c.md."""

    epochs: int = AUTO
    """ppo: passes over each segment."""
    minibatches: int = AUTO
    """ppo: updates in each pass."""
    clip_range: float = AUTO
    """ppo: how far an action's odds may move before they stop earning (ε)."""

    def resolved(self, algorithm: str, kind: str) -> Self:
        made: Any = super().resolved(algorithm, kind)
        if (steps := made.num_envs * made.segment) % made.minibatches:
            raise InputError(
                f"--minibatches {made.minibatches} must divide --num-envs x --segment, which is "
                f"{steps}."
            )
        return made
