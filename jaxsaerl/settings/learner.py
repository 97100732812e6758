"""Settings of the critic and the learners, and their standard values for each kind of input."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from jaxsaerl.settings.fields import Count, Range, Settings

# Longer returns bias the values, but carry the news of a fall back sooner.
N_STEP_WITH_TERMINATIONS = 3
ENVS_A_BATCH, REPLAY_SIZE = 32, 100_000
_SAC = {
    "hidden": [128, 128],
    "critic_hidden": [128, 128],
    "activation": "relu",
    "layer_norm": False,
}
_SAC |= {"critic_updates": 2.0, "batch_size": 64, "num_envs": 2, "random_frames": 5000}
_SAC |= {"learning_rate": 1e-3, "envs_a_batch": ENVS_A_BATCH, "replay_size": 250_000}
_DQN = {"activation": "relu", "layer_norm": True, "batch_size": 64, "learning_rate": 1e-3}
_DQN |= {
    "num_envs": 16,
    "critic_updates": 1 / 16,
    "random_frames": 5000,
    "envs_a_batch": ENVS_A_BATCH,
    "replay_size": REPLAY_SIZE,
    "n_step": 3,
}
STANDARD: dict[str, dict[str, dict[str, Any]]] = {
    "sac": {"vector": _SAC, "image": _SAC | {"critic_updates": 0.25}},
    "dqn": {
        "vector": _DQN
        | {"hidden": [128, 128], "num_envs": 4, "critic_updates": 0.5, "random_frames": 1000},
        "image": _DQN | {"hidden": [64]},
        # With so few updates, long returns are what carries a reward back to its cause.
        "atari": _DQN
        | {"batch_size": 32, "random_frames": 8000, "learning_rate": 3e-4, "n_step": 20},
    },
    # The critic as a surrogate.
    "pe-saerl": {
        "vector": {"critic_hidden": [64, 64], "batch_size": 64},
        "image": {"critic_hidden": [64], "batch_size": 32},
        "atari": {"critic_hidden": [256], "batch_size": 32},
    },
}


@dataclass(frozen=True, kw_only=True)
class CriticSettings(Settings):
    """How the critic learns. Open defaults follow the observations: see docs/algorithms.md."""

    critic_updates: float | None = None
    """Updates for each action played. In pe-saerl this is the first rate, which then falls."""
    batch_size: Annotated[int, Range(2, 2**20)] | None = None
    """Transitions in an update. It grows by as many again for every --envs-a-batch in play."""
    envs_a_batch: int | None = None
    """Beyond this many environments or episodes at once, more data makes the batches larger and not
    the updates more. By default 32."""
    discount: Annotated[float, Range(0, 0.9999)] = 0.99
    """Of future rewards."""
    n_step: Annotated[int, Range(1, 100)] | None = 5
    """Real rewards in a target before the critic's own estimate. By default sac
    takes 1, and 3 while its replay buffer holds a termination. dqn takes 3, and 20 on Atari."""
    target_rate: Annotated[float, Range(1e-6, 1)] = 0.02
    """The share of its gap that a target network closes at each update."""
    replay_size: Annotated[int, Range(1024, 2**30)] | None = None
    """Steps that the replay buffer holds. By default 100,000, and 250,000 for sac's learner."""


@dataclass(frozen=True, kw_only=True)
class CriticNetworkSettings(Settings):
    """The critic's network."""

    critic_hidden: tuple[int, ...] | None = None
    """Widths of its dense layers."""
    critic_norm: Literal["layer", "batch"] = "layer"
    """Their normalisation. With batch there is no target network, as in CrossQ."""
    twin_critics: bool = False
    """Take the lesser of two critics' targets."""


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
    """The learner's play. Open defaults follow the observations: see docs/algorithms.md."""

    num_envs: int | None = None
    """Environments in play at once."""
    learning_rate: float | None = None
    """Adam's, at first. It falls along a cosine over the schedule, to a tenth."""
    random_frames: Count | None = None
    """Frames of random play before the first update. By default at most a tenth of the schedule."""


@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(Settings):
    """sac's actor."""

    actor_delay: Annotated[int, Range(1, 100)] = 2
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
