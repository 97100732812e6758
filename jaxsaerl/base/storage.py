"""The keys under which a state's arrays are saved.

A key is part of the file format, and a class's layout is not. A field is stored under its own name
unless its class gives it another key, so fields can be renamed and regrouped without a migration.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax

Class = TypeVar("Class", bound=type)
INLINE = ""
"""The key of a field whose own fields are stored as if they were its parent's."""


def stored_as(**keys: str) -> Callable[[Class], Class]:
    """Give fields of a state's class their keys. A key may be a path, such as "a/b"."""

    def decorate(cls: Any) -> Any:
        cls._stored_as = keys
        return cls

    return decorate


def _walk(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    keys = getattr(node, "_stored_as", {})
    for place, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
        if not place:
            yield "/".join(filter(None, path)), child
        else:
            name = jax.tree_util.keystr(place, simple=True)
            yield from _walk(child, (*path, keys.get(name, name)))


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_arrays(state: Any) -> dict[str, Any]:
    """A state's arrays by their keys. A random key is its data."""
    return {key: jax.random.key_data(x) if _is_key(x) else x for key, x in _walk(state, ())}


def from_arrays(template: Any, arrays: Mapping[str, Any]) -> Any:
    """The inverse of `to_arrays`, for a state of the same form as `template`."""

    def restored(key: str, like: Any) -> jax.Array:
        array = jax.device_put(arrays[key])
        return jax.random.wrap_key_data(array) if _is_key(like) else array

    leaves = [restored(key, like) for key, like in _walk(template, ())]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
