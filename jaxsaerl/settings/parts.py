"""The settings of an assembly: which parts go together, their defaults, and what none reads."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple, Self

from jaxsaerl.base.errors import InputError
from jaxsaerl.settings.environment import PolicySettings, RolloutSettings
from jaxsaerl.settings.fields import flag, names
from jaxsaerl.settings.learner import (
    ATARI_STALL_FRAMES,
    STANDARD,
    ActorCriticSettings,
    CriticNetworkSettings,
    CriticSettings,
    QLearnerSettings,
    RlActorSettings,
)
from jaxsaerl.settings.own import is_own
from jaxsaerl.settings.search import (
    EmbeddingSettings,
    SearchSettings,
    SurrogateSettings,
    has_matrix,
    is_centred,
    population_rule,
)

# A matrix strategy takes about D³ operations a generation. Above the first of these it moves to a
# subspace unless told otherwise, and above the second it is refused.
_MATRIX_DIMENSIONS, _MOST_MATRIX_DIMENSIONS = 256, 4096
_POPULATION, _MOST_PROCESSES = 16, 20_000
_NORMALISED_RANGES = {"ncs": 0.5, "ces": round(0.05 * math.sqrt(3), 4)}
_EMBEDDING_FOR = {"critic": "behaviour", "gaussian-process": "behaviour", "fuzzy": "random"}


class _Rates(NamedTuple):
    step_size: float
    critic_updates: float
    actor_rate: float


# Larger networks need finer steps, and their critics cost more.
_RATES = {
    "mlp": _Rates(0.1, 1.0, 3e-3),
    "small-cnn": _Rates(0.03, 0.5, 1e-3),
    "patch-cnn": _Rates(0.01, 0.25, 3e-4),
    "nature-cnn": _Rates(0.01, 0.25, 3e-4),
}


def _rates(policy: PolicySettings) -> _Rates:
    """The user's own network is taken to be like the one for vectors, or for small images."""
    like = "mlp" if policy.normalise_observations else "small-cnn"
    return _RATES.get(str(policy.network), _RATES[like])


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


class Parts(NamedTuple):
    search: SearchSettings
    embedding: EmbeddingSettings
    surrogate: SurrogateSettings
    critic: CriticSettings
    critic_network: CriticNetworkSettings
    actor: RlActorSettings

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """The parts that `values` ask for, or an InputError if they cannot go together."""
        parts = cls(
            SearchSettings.pick(values),
            EmbeddingSettings.pick(values),
            SurrogateSettings.pick(values),
            CriticSettings.pick(values),
            CriticNetworkSettings.pick(values),
            RlActorSettings.pick(values),
        )
        conflicts = parts._search_conflicts(), parts._embedding_conflicts(), parts._use_conflicts()
        for conflict, message in chain(*conflicts):
            if conflict:
                raise InputError(message)
        name, population = parts.search.search, parts.search.population
        least, multiple = population_rule(name)
        if population is not None and (population < least or population % multiple):
            rule = f" and a multiple of {multiple}" if multiple > 1 else ""
            raise InputError(
                f"--search {name} needs a --population that is at least {least}{rule}, not "
                f"{population}."
            )
        return parts

    def _search_conflicts(self) -> list[tuple[Any, str]]:
        search = self.search
        plain = self.surrogate.surrogate == "none" and not self.embedding.decoding
        plain = plain and self.embedding.embedding in (None, "none")
        return [
            (
                search.search == "ncs" and (search.population or 0) > _MOST_PROCESSES,
                f"NCS compares every pair of its processes, so --population is at most "
                f"{_MOST_PROCESSES:,}. Lower it, or use --search ces.",
            ),
            (
                search.rank and not (plain and search.search in ("open-es", "ces")),
                "--rank never forms a member's weights, so it needs --search open-es or ces, "
                "--surrogate none, and no embedding.",
            ),
            (
                search.optimizer and (search.rank or search.search in ("ncs", "ces")),
                "--optimizer is for evosax's strategies that estimate a gradient, without --rank.",
            ),
            (
                search.parents and search.search != "ces",
                f"--parents is for --search ces, not {search.search}. Leave it out.",
            ),
            (
                (search.parents or 0) > (search.population or _POPULATION),
                f"--parents {search.parents} are more than the population. Raise --population.",
            ),
        ]

    def _embedding_conflicts(self) -> list[tuple[Any, str]]:
        embedding, decoding = self.embedding.embedding, self.embedding.decoding
        critic = self.surrogate.surrogate == "critic"
        reads_actions = "--surrogate critic reads a policy's actions, so it has no use for"
        return [
            (
                decoding and embedding == "none",
                f"--decoding {decoding} needs an embedding. Add --embedding random.",
            ),
            (
                decoding == "literal" and embedding not in (None, "random", "none"),
                f"--decoding literal plays a decoded code, and --embedding {embedding} only "
                "scores. Use --embedding random, or leave --decoding out.",
            ),
            (
                decoding == "literal" and self.search.search != "ncs",
                f"--decoding literal replaces the samples from which --search {self.search.search} "
                "computes its update. Use --search ncs, or --decoding subspace.",
            ),
            (
                critic and (embedding == "autoencoder" or is_own(embedding)),
                f"{reads_actions} an autoencoder's code, or your own. Use --surrogate "
                "gaussian-process or fuzzy, or leave --embedding out.",
            ),
            (
                critic
                and (decoding == "literal" or (embedding, decoding) == ("random", "candidate")),
                f"{reads_actions} a random code. Use --decoding subspace, or --surrogate fuzzy.",
            ),
        ]

    def _use_conflicts(self) -> list[tuple[Any, str]]:
        use, name = self.surrogate, self.surrogate.surrogate
        return [
            (
                use.follow_gradient and name != "critic",
                f"--follow-gradient needs the critic, not --surrogate {name}. Use "
                "--surrogate-generations.",
            ),
            (
                use.surrogate_generations and name in ("none", "oracle"),
                f"--surrogate-generations needs scores that take no episodes, which --surrogate "
                f"{name} does not give. Use critic or gaussian-process.",
            ),
            (
                use.spoil != "none" and name in ("none", "oracle"),
                f"--spoil needs a surrogate that learns, not {name}. Leave it out.",
            ),
            (
                self.has_actor and self._has_own_anchors,
                "an RL actor needs one space to move in, and NCS's processes share none under this "
                "decoding. Use --embedding behaviour, another --search, or only --candidates.",
            ),
        ]

    @property
    def _embedding(self) -> str | None:
        name = self.surrogate.surrogate
        return self.embedding.embedding or (
            "behaviour" if is_own(name) else _EMBEDDING_FOR.get(name)
        )

    @property
    def _has_own_anchors(self) -> bool:
        decoding = self.embedding.decoding or (self._embedding == "random" and "subspace")
        return self.search.search == "ncs" and decoding in ("subspace", "literal")

    @property
    def has_actor(self) -> bool:
        use = self.surrogate
        return use.surrogate != "model" and bool(use.follow_gradient or use.surrogate_generations)

    @property
    def members(self) -> int:
        """Policies that play a generation: the population, and a centre and RL actor beside it."""
        assert self.search.population
        beside = self.has_actor and is_centred(self.search.search)
        return self.search.population + 2 * beside

    @property
    def reads_codes(self) -> bool:
        name = self.surrogate.surrogate
        return name in ("fuzzy", "gaussian-process") or is_own(name)

    @property
    def reads_behaviour(self) -> bool:
        """Whether a policy is asked for its actions on stored states, outside any episode."""
        embedded = self.reads_codes and self._embedding == "behaviour"
        return embedded or self.surrogate.surrogate == "critic"

    @property
    def is_keyed(self) -> bool:
        """Whether members stay the keys of their noise until they play."""
        plain = self.surrogate.surrogate == "none" and not self.uses_matrix
        return bool(self.search.rank or (self.search.search == "ces" and plain))

    @property
    def needs_transitions(self) -> bool:
        embedding, surrogate = self.embedding.embedding, self.surrogate.surrogate
        embedded = self.reads_codes and (embedding == "behaviour" or is_own(embedding))
        return embedded or surrogate == "critic" or is_own(surrogate)

    @property
    def uses_matrix(self) -> bool:
        """Candidate decoding encodes only for the surrogate's sake."""
        if self.embedding.decoding == "candidate":
            return self.reads_codes and self.embedding.embedding == "random"
        return self.embedding.decoding is not None

    def rollouts(self, given: RolloutSettings, atari: bool) -> RolloutSettings:
        """`given` with its defaults. A search that compares across generations must average over
        the starts, but Atari's episodes are too long for that: only the elite gets more."""
        episodes = 1 if is_centred(self.search.search) or atari else 3
        return given.filled({"episodes": episodes, "stall_frames": ATARI_STALL_FRAMES * atari})

    def resolved(self, policy: PolicySettings, size: int, kind: str = "vector") -> "Parts":
        """These settings with every open choice made, for policies of `size` weights."""
        parts = self._replace(
            embedding=self._resolve_embedding(size), surrogate=self._resolve_use()
        )
        standard = STANDARD["pe-saerl"][kind] | _rates(policy)._asdict()
        return parts._replace(
            search=parts._resolve_search(policy),
            critic=self.critic.filled(standard),
            critic_network=self.critic_network.filled(standard),
            actor=self.actor.filled(standard),
        )

    def _resolve_embedding(self, size: int) -> EmbeddingSettings:
        given, name = self.embedding, self.search.search
        matrix, decoding = has_matrix(name), given.decoding
        if matrix and size > _MATRIX_DIMENSIONS and given.embedding != "none":
            decoding = decoding or "subspace"
        embedding: Any = self._embedding
        if embedding is None or (decoding == "literal" and not given.embedding):
            embedding = "random" if decoding else "none"
        if embedding == "random":
            decoding = decoding or "subspace"
        dimensions = given.code_size if decoding == "subspace" else size
        if matrix and dimensions > _MOST_MATRIX_DIMENSIONS:
            raise InputError(
                f"--search {name} holds a {dimensions:,} by {dimensions:,} matrix. Run it in a "
                "random subspace with --embedding random --decoding subspace --code-size 100, or "
                "use sep-cma-es or snes."
            )
        return replace(given, embedding=embedding, decoding=decoding)

    def _resolve_use(self) -> SurrogateSettings:
        use = self.surrogate
        other_use = use.surrogate_generations or (use.candidates or 1) > 1 or self._has_own_anchors
        follow = _first(use.follow_gradient, use.surrogate == "critic" and not other_use)
        alone = follow or use.surrogate_generations or use.surrogate == "none"
        return replace(
            use, follow_gradient=follow, candidates=use.candidates or (1 if alone else 16)
        )

    def _resolve_search(self, policy: PolicySettings) -> SearchSettings:
        given, ncs = self.search, self.search.search == "ncs"
        # With an RL actor, short generations feed the critic's progress back sooner.
        small = self.has_actor and given.search == "open-es"
        population = given.population or (6 if ncs else 4 if small else _POPULATION)
        # Members are the critic's only exploration, so beside it they spread twice as far.
        wide = 2 if self.surrogate.follow_gradient and policy.network == "mlp" else 1
        # A failure in a model costs nothing, so a search there takes longer steps.
        in_a_model = self.surrogate.surrogate == "model"
        wide = 3 if in_a_model else wide
        # With normalised layers, a mutation of all the weights is as large as one in the subspace.
        step_size = (
            (0.1 if policy.virtual_batch_norm else 0.2) if ncs else wide * _rates(policy).step_size
        )
        step_size = _first(
            given.step_size, 0.01 if self.embedding.decoding == "subspace" else step_size
        )
        # Normalised layers ignore their weights' scale, which then sets what a mutation changes.
        bound = _NORMALISED_RANGES.get(given.search, 0.0) if policy.virtual_batch_norm else 0.0
        parents = given.parents or (-(-population // 16) if given.search == "ces" else None)
        rate = step_size * math.sqrt(population) / (17 if in_a_model else 25)
        return replace(
            given,
            population=population,
            parents=parents,
            initial_range=_first(given.initial_range, bound),
            step_size=step_size,
            learning_rate=_first(given.learning_rate, rate),
        )


def _unread_by_parts(parts: Parts) -> Iterable[str]:
    search, surrogate = parts.search.search, parts.surrogate.surrogate
    embedding, subspace = parts.embedding.embedding, parts.embedding.decoding == "subspace"
    ncs, critic = search == "ncs", surrogate == "critic"
    refreshed = parts.reads_codes and embedding not in ("random", "none")
    learned = embedding if parts.reads_codes or critic else None
    model = surrogate == "model"
    of_the_critic = {*names(CriticSettings, CriticNetworkSettings)} - {"replay_size"}
    read = {
        ("acceptance", "epoch", "diversity_weight", "step_size_rate"): ncs,
        ("learning_rate",): search not in ("ncs", "ces"),
        ("step_size_range",): search != "ces",
        ("embedding",): learned or embedding in ("random", "none"),
        ("code_size",): parts.uses_matrix or learned == "autoencoder",
        ("code_bound",): ncs and subspace,
        ("phase",): subspace and not model,
        ("probes",): critic or learned == "behaviour",
        ("refresh",): refreshed,
        ("candidates",): surrogate != "none" and not model,
        ("trust", "spoil"): not model,
        ("archive_size",): refreshed or (parts.reads_codes and not is_own(surrogate)),
        ("neighbours", "fuzziness"): surrogate == "fuzzy",
        ("optimism",): surrogate == "gaussian-process",
        (*of_the_critic, "target_noise"): critic,
        ("replay_size",): critic or model,
        ("actor_rate",): parts.has_actor,
    }
    return (name for group, used in read.items() if not used for name in group)


def unread(settings: Mapping[str, Any], given: Iterable[str]) -> list[str]:
    """Those of `given` that a run with these resolved `settings` ignores."""
    ignored = {*_unread_by_parts(Parts.pick(settings))} if "search" in settings else set()
    if "population_share" in settings:  # Only one of the two learners runs.
        discrete = settings["critic_hidden"] is None
        other = (ActorCriticSettings, CriticNetworkSettings) if discrete else (QLearnerSettings,)
        ignored |= {*names(*other), "chunk"}
    if str(settings.get("env")).startswith(("gymnax:", "brax:", "playground:")):
        ignored.add("threads")
    if settings.get("critic_norm") == "batch" and settings["critic_hidden"] is not None:
        ignored.add("target_rate")
    if settings.get("optimizer"):
        ignored.add("learning_rate")
    # These two resolve to nothing where they do not apply.
    ignored |= {name for name in ("physics", "compress_observations") if not settings.get(name)}
    return [name for name in given if name in ignored]


def refuse_unread(settings: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    asked = (name for name, value in given.items() if value is not None and value is not False)
    if found := unread(settings, asked):
        replaced = "learning_rate" in found and settings.get("optimizer")
        fix = "Your optimizer has its own rate" if replaced else "Leave it out"
        raise InputError(f"nothing in this run reads {', '.join(map(flag, found))}. {fix}.")
