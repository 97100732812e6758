"""From resolved settings to a sampler that fits in memory."""

from itertools import pairwise

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.tasks.family import GymnasiumTasks, TaskFamily
from jaxsaerl.envs.tasks.goal_space import GoalSpace
from jaxsaerl.meta import saved
from jaxsaerl.meta.maml import MetaLearner
from jaxsaerl.meta.sampler import Sampler
from jaxsaerl.meta.specialists import Specialists
from jaxsaerl.policies.gaussian import GaussianPolicy
from jaxsaerl.runtime import hardware, memory
from jaxsaerl.settings.meta import MamlSettings

# Beyond this a CPU's simulators leave its cache, and get slower.
_CPU_EPISODES = 200
# Copies of a layer's activations that differentiating through one inner step keeps, at most.
_ACTIVATION_COPIES = 12


def _task_bytes(family: TaskFamily, settings: MamlSettings) -> tuple[int, int, int]:
    """For one task: its samples, its learner's working memory, and one policy's weights."""
    assert settings.rollouts is not None
    sizes = (family.observation_size, *settings.hidden, family.action_size)
    steps = settings.rollouts * family.horizon * (settings.inner_steps + 1)
    weights = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
    samples = 3 * steps * (sizes[0] + sizes[-1] + 2)
    return 4 * samples, 4 * _ACTIVATION_COPIES * (steps * sum(sizes) + weights), 4 * weights


def sampler(
    family: TaskFamily, settings: MamlSettings, tasks: int, models: int, kept: int = 4
) -> Sampler:
    """A sampler for `models` models with `tasks` tasks each, and `kept` policies for each task."""
    assert settings.rollouts is not None and settings.inner_rate is not None
    samples, working, weights = _task_bytes(family, settings)
    on_cpu, available = hardware.on_cpu(), memory.device_bytes()
    fitting = (
        _CPU_EPISODES // settings.rollouts if on_cpu else available // 2 // (samples + working)
    )
    chunk = min(settings.chunk or max(fitting, 1), tasks * models)
    # A CPU learns fastest a task at a time, when the activations stay in its cache.
    learned_at_once = 1 if on_cpu else min(chunk, tasks)
    held = max(tasks, chunk)
    busy = learned_at_once * held // tasks + settings.fisher_fraction * held
    needs = {
        "the rollouts: lower --rollouts or the number of tasks": held * samples,
        "the gradients: lower --rollouts, --chunk, --hidden or --inner-steps": busy * working,
        "the policies: lower --hidden or the number of tasks": (kept * held + 3 * models) * weights,
    }
    memory.require(needs, available)
    assert settings.max_kl
    learner = MetaLearner(
        GaussianPolicy(family.action_size, settings.hidden).distribution,
        inner_rate=settings.inner_rate,
        discount=settings.discount,
        trace=settings.gae_lambda,
        first_order=settings.first_order,
        max_kl=settings.max_kl,
        cg_iterations=settings.cg_iterations,
        fisher_fraction=settings.fisher_fraction,
        chunk=learned_at_once,
        spread=hardware.spread,
    )
    return Sampler(family, learner, settings.rollouts, chunk)


def require_fit(models: saved.Models | Specialists, family: TaskFamily, source: object) -> None:
    """Refuse models whose inputs or outputs are not those of `family`."""
    has = (models.observation_size, models.network.action_size)
    needs = (family.observation_size, family.action_size)
    if has != needs:
        raise InputError(
            f"the models in {source} map {has[0]} observations to {has[1]} actions, but "
            f"{family.name} has {needs[0]} and {needs[1]}. Use a run on the same body."
        )


def require_same_sizes(specialists: Specialists, family: TaskFamily, source: object) -> None:
    """`require_fit`, and of the goals too. A Gymnasium factory's spaces are checked as it plays."""
    if (needs := GoalSpace.of(family).size) != specialists.goals.size:
        raise InputError(
            f"the goals of {source} have {specialists.goals.size} numbers, but those of "
            f"{family.name} have {needs}. Give the family that it was trained on."
        )
    if not isinstance(family.simulator, GymnasiumTasks):
        require_fit(specialists, family, source)
