"""What can be asked for by name."""

from typing import get_args

from jaxsaerl.settings import algorithms, embedding, meta, search, studies, surrogate
from jaxsaerl.settings.catalogue import ENVIRONMENTS
from jaxsaerl.settings.environment import NetworkName


def available() -> dict[str, list[str]]:
    """The names of the algorithms, their parts and the environments, by heading."""
    parts = {
        "searches": search.SearchName,
        "acceptance rules": search.AcceptanceName,
        "embeddings": embedding.EmbeddingName,
        "decodings": embedding.DecodingName,
        "surrogates": surrogate.SurrogateName,
        "networks": NetworkName,
    }
    return {
        "algorithms": list(algorithms.ALGORITHMS),
        **{heading: list(get_args(names)) for heading, names in parts.items()},
        "meta-training algorithms": list(get_args(meta.MetaAlgorithm)),
        "meta-testing methods": list(get_args(meta.Method)),
        "task families": list(meta.FAMILIES),
        "studies": list(studies.built_in()),
        **{
            f"{simulator} environments": [f"{simulator}:{name}" for name in names]
            for simulator, names in ENVIRONMENTS.items()
        },
    }
