"""What can be asked for by name."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from jaxsaerl.settings import algorithms, meta, search
from jaxsaerl.settings.catalogue import ENVIRONMENTS
from jaxsaerl.settings.environment import NetworkName
from jaxsaerl.settings.fields import check


def available(search: str | None = None) -> dict[str, list[str]]:
    """The names of the algorithms, their parts and the environments, by heading.

    Args:
        search: Keep only the names that contain each of these words, whatever their case. The
            thousands of EnvPool's, Gymnasium's and Playground's environments are searched too.
    """
    if search is None:
        return _written_out()
    words = check("search", str, search).lower().split()
    found = {
        heading: [name for name in names if all(word in name.lower() for word in words)]
        for heading, names in (_written_out() | _registered()).items()
    }
    return {heading: names for heading, names in found.items() if names}


def built_in_studies() -> dict[str, Path]:
    folder = Path(__file__).parent.parent / "studies" / "built_in"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _registered() -> dict[str, list[str]]:
    names = {
        "envpool": import_module("envpool").list_all_envs(),
        "gymnasium": import_module("gymnasium").registry,
    }
    if find_spec("mujoco_playground"):
        names["playground"] = import_module("jaxsaerl.envs.compiled").playground_registry().ALL_ENVS
    return {f"{x} environments": [f"{x}:{name}" for name in sorted(names[x])] for x in names}


def _written_out() -> dict[str, list[str]]:
    parts = {
        "searches": search.SearchName,
        "acceptance rules": search.AcceptanceName,
        "embeddings": search.EmbeddingName,
        "decodings": search.DecodingName,
        "surrogates": search.SurrogateName,
        "networks": NetworkName,
    }
    return {
        "algorithms": list(algorithms.ALGORITHMS),
        **{heading: list(get_args(names)) for heading, names in parts.items()},
        "meta-training algorithms": list(get_args(meta.MetaAlgorithm)),
        "meta-testing methods": list(get_args(meta.Method)),
        "task families": list(meta.FAMILIES),
        "studies": list(built_in_studies()),
        **{
            f"{simulator} environments": [f"{simulator}:{name}" for name in names]
            for simulator, names in ENVIRONMENTS.items()
        },
    }
