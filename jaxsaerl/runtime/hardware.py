"""The devices of this process, and how work is spread over them."""

import logging
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsaerl.base.errors import InputError
from jaxsaerl.settings.run import DeviceSettings

_AXIS = "shares"
_NVIDIA = Path("/dev")
_PLUGINS = {
    "gpu": 'Install JAX\'s plugin for its driver, with `pip install ".[cuda12]"` or ".[cuda13]"',
    "tpu": 'On a TPU VM, install JAX\'s plugin with `pip install ".[tpu]"`',
}
_chosen: list[Any] = []
_logger = logging.getLogger("jaxsaerl")
_INTEL_MAC = ("darwin", "x86_64")


def devices() -> list[Any]:
    """Those of the run under way. Outside a run, spreading work is left to the user."""
    return _chosen or jax.local_devices()[:1]


def on_cpu() -> bool:
    return devices()[0].platform == "cpu"


def _has_gpu() -> bool:
    return any(_NVIDIA.glob("nvidia[0-9]*"))


def _find(settings: DeviceSettings) -> list[Any]:
    try:
        found = jax.local_devices(backend=settings.device)
    except RuntimeError as error:
        if settings.device not in _PLUGINS:
            raise InputError(f"JAX cannot start: {error}".splitlines()[0]) from None
        present = settings.device == "gpu" and _has_gpu()
        cause = "cannot use this machine's GPU" if present else f"finds no {settings.device}"
        raise InputError(
            f"JAX {cause}. {_PLUGINS[settings.device]}, or use --device cpu."
        ) from None
    wanted = settings.device or jax.config.values["jax_platforms"]
    if found[0].platform == "cpu" and _has_gpu() and not wanted:
        _logger.warning(
            "This machine has a GPU that JAX cannot use, so the CPU does the work. %s. "
            "--device cpu hides this message.",
            _PLUGINS["gpu"],
        )
    if (settings.devices or 0) > len(found):
        raise InputError(
            f"--devices {settings.devices} is more than the {len(found)} that JAX finds. Lower it."
        )
    return found[: settings.devices]


@contextmanager
def using(settings: DeviceSettings) -> Iterator[None]:
    """Run the block on these devices. The choice holds for all threads, as steps run on several."""
    if jax.config.values["jax_enable_x64"]:
        raise InputError(
            "jax_enable_x64 is on, and jaxsaerl works in 32 bits. Unset JAX_ENABLE_X64, or call "
            "`jax.config.update('jax_enable_x64', False)` first."
        )
    if (system := (sys.platform, platform.machine()))[0] == "win32" or system == _INTEL_MAC:
        raise InputError(
            "jaxsaerl runs on Linux and on Apple silicon: its simulators and JAX do not all run on "
            "Windows or an Intel Mac. On Windows, use the Windows Subsystem for Linux."
        )
    before, default = list(_chosen), jax.config.values["jax_default_device"]
    if not before or settings.device or settings.devices:
        _chosen[:] = _find(settings)
    if _chosen[0] != jax.local_devices()[0]:
        jax.config.update("jax_default_device", _chosen[0])
    try:
        yield
    finally:
        _chosen[:] = before
        jax.config.update("jax_default_device", default)


@contextmanager
def at_most(count: int | None) -> Iterator[None]:
    """Run the block on the first so many of the devices in use, or on all."""
    before = list(_chosen)
    _chosen[:] = devices()[:count]
    try:
        yield
    finally:
        _chosen[:] = before


def _everywhere() -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices()), (_AXIS,)), PartitionSpec())


def replicate(tree: Any) -> Any:
    """`tree` on every device, as `spread` leaves its results, so that one program serves both."""
    return tree if len(devices()) == 1 else jax.device_put(tree, _everywhere())


def padded_rows(count: int, multiple: int) -> np.ndarray:
    """0 to `count` - 1, with the last repeated until their number is a multiple."""
    return np.minimum(np.arange(-(-count // multiple) * multiple), count - 1)


def spread(function: Callable[[Any], Any], tree: Any) -> Any:
    """`function(tree)` inside `jit`, with each device taking its share of the leading axis.

    `function` must treat rows alike and apart. Copies of the last fill the shares, and are dropped.
    """
    count = len(jax.tree.leaves(tree)[0])
    if len(devices()) == 1 or count == 1:
        return function(tree)
    whole, rows = _everywhere(), padded_rows(count, len(devices()))
    share = PartitionSpec(_AXIS)
    shared = jax.shard_map(
        function, mesh=whole.mesh, in_specs=share, out_specs=share, check_vma=False
    )
    if len(rows) > count:
        tree = jax.tree.map(lambda leaf: leaf[rows], tree)
    gathered = jax.lax.with_sharding_constraint(shared(tree), whole)
    return jax.tree.map(lambda leaf: leaf[:count], gathered)
