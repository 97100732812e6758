"""Settings of the environment, and of the policy that plays it."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Self

from jaxsaerl.base.errors import InputError
from jaxsaerl.settings.catalogue import parse_env
from jaxsaerl.settings.fields import AUTO, Count, Range, Settings, flag
from jaxsaerl.settings.own import is_own

ATARI_FRAME_SKIP = 4
ATARI_EPISODE_FRAMES = 100_000
NetworkName = Literal["nature-cnn", "patch-cnn", "small-cnn", "mlp", "gru"]
Pipeline = Literal["generalized", "mjx", "positional", "spring"]
# Settings of an environment that shape its observations, and so go where its policy goes.
OF_THE_NETWORK = ("channels_first", "history", "action_masks", "env_format")
_READERS = {
    "sticky_actions": "atari",
    "pipeline": "brax",
    "workers": "gymnasium",
    "step_timeout": "gymnasium",
}


@dataclass(frozen=True, kw_only=True)
class EnvSettings(Settings):
    """The environment and its protocol, for training and tests alike."""

    env: str
    """Such as atari:Freeway, gymnax:CartPole-v1, brax:hopper, mujoco:HalfCheetah-v4,
    envpool:CheetahRun-v1, playground:CartpoleBalance or gymnasium:Acrobot-v1, or your own as
    module:function. Arguments may follow, as in 'CartPole-v1(gravity=5.0)'."""
    max_episode_frames: int | None = None
    """Cut episodes here. By default 100,000 on Atari, and elsewhere the environment's limit.
    One that states none is played to its own end."""
    sticky_actions: Annotated[float, Range(0, 1)] | None = None
    """Atari: the chance that a frame repeats the last action. 0, or 0.25 for ALE/ names."""
    history: Annotated[int, Range(1, 1000)] | None = None
    """The policy sees this many observations: the newest, and those before it."""
    action_masks: bool | None = None
    """Obey the environment's action masks. On by default."""
    pipeline: Pipeline | None = None
    """Brax: the physics. By default generalized, which keeps MuJoCo's model."""
    channels_first: bool | None = None
    """Pictures are (channels, height, width). By default that is told from their shape. With
    --no-channels-first, or a part of your own that reads them, they are left as they come."""
    env_format: int | None = field(default=None, metadata={"option": False})
    """Set by the migration of an older run: its environment is read as in that format."""
    threads: int | None = None
    """EnvPool's cores. By default those that this job was given."""
    workers: Annotated[int, Range(1, 4096)] | None = None
    """Gymnasium: the processes that run its environments. By default one for each core."""
    step_timeout: Annotated[float, Range(1e-3, 1e6)] | None = None
    """Gymnasium: seconds after which a step or a reset counts as hung. By default 60."""

    def canonical(self) -> Self:
        """These settings with the canonical name, and with the defaults that it implies."""
        name = None if is_own(self.env) else parse_env(self.env)
        simulator = name.simulator if name else "gymnasium"
        for setting, reader in _READERS.items():
            if getattr(self, setting) and simulator != reader:
                raise InputError(
                    f"{flag(setting)} is for {reader}: environments, not {name or self.env}. "
                    "Leave it out."
                )
        if name is None or simulator != "atari":
            pipeline = (self.pipeline or "generalized") if simulator == "brax" else None
            env = str(name) if name else self.env
            return replace(self, env=env, sticky_actions=None, pipeline=pipeline)
        if (self.history or 1) > 1:
            raise InputError("an Atari screen already holds four frames. Leave out --history.")
        sticky = name.sticky_actions if self.sticky_actions is None else self.sticky_actions
        if name.sticky_actions not in (None, sticky):
            raise InputError(
                f"{self.env} means --sticky-actions {name.sticky_actions}, not {sticky}. "
                f"Use --env {name} to choose your own."
            )
        frames = self.max_episode_frames or ATARI_EPISODE_FRAMES
        if frames < ATARI_FRAME_SKIP:
            raise InputError(
                f"--max-episode-frames must be at least {ATARI_FRAME_SKIP} on Atari, where one "
                f"action takes that many, not {frames}."
            )
        return replace(self, env=str(name), sticky_actions=sticky or 0.0, max_episode_frames=frames)


@dataclass(frozen=True, kw_only=True)
class PolicySettings(Settings):
    """The policy's network."""

    network: NetworkName | None = None
    """By default nature-cnn on Atari (patch-cnn with the critic), small-cnn on other images, and
    mlp on vectors. gru has memory, and is trained by evolution alone. Or your own
    Flax module, as module:function."""
    hidden: tuple[int, ...] | None = None
    """Widths of the dense layers. By default 512 (nature-cnn), 256 (patch-cnn), 32 (small-cnn)
    or 32 32 (mlp). gru has 16, its memory. The learners have wider ones."""
    activation: Literal["tanh", "relu"] | None = None
    """By default tanh for an mlp, and relu for the other networks and for sac and dqn."""
    layer_norm: bool | None = None
    """Layer normalisation in the hidden dense layers. On by default for dqn."""
    virtual_batch_norm: bool | None = None
    """Normalise each layer over 128 states from random play. On by default for nature-cnn."""
    normalise_observations: bool | None = None
    """Standardise observations by all that training has seen. On by default, but for Atari,
    MinAtar and pictures that your own network reads."""
    compress_observations: bool = False
    """Pass observations through arcsinh first, so that a few huge ones cannot flatten the rest.
    For mlp. pe-saerl turns it on, but for Gymnasium and your own environments."""
    sample_actions: bool | None = None
    """Draw a discrete action from the outputs' softmax, instead of taking the largest. On by
    default for ppo and a3c on Atari, which is how they are trained and usually scored."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """Atari: of the weights as they act. bfloat16 halves what an accelerator must read."""


@dataclass(frozen=True, kw_only=True)
class RolloutSettings(Settings):
    """How a population is played."""

    episodes: int = AUTO
    """Episodes in a fitness, from starts that a generation shares. By default 1 for a
    distribution-based search and on Atari, and otherwise 3. In a model, 8 imagined ones.
    In saerl, those that a member must have played before it can be saved: 3."""
    stall_frames: Count = AUTO
    """End a training episode after this many frames without a reward. Tests never do. By default
    3,000 on Atari, and elsewhere 0: never."""
    chunk: int | None = None
    """Members in play at once on each device. By default as many as memory allows."""
