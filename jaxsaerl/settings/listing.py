"""What can be asked for by name."""

from typing import get_args

from jaxsaerl.settings import algorithms, evolution, meta, studies
from jaxsaerl.settings.catalogue import ENVIRONMENTS
from jaxsaerl.settings.environment import NetworkName


def available() -> dict[str, list[str]]:
    """The names of the algorithms, their parts and the environments, by heading."""
    parts = {
        "searches": evolution.SearchName,
        "acceptance rules": evolution.AcceptanceName,
        "embeddings": evolution.EmbeddingName,
        "decodings": evolution.DecodingName,
        "surrogates": evolution.SurrogateName,
        "networks": NetworkName,
    }
    return {
        "algorithms": list(algorithms.DESCRIPTIONS),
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
