"""The processes that share a run, through `jax.distributed`.

Each holds the whole state and computes the same updates on its own devices. They share out only
the playing, of the first process's policies, and exchange what came of it.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxsaerl.base.errors import InputError, RunError
from jaxsaerl.runtime.hardware import padded_rows
from jaxsaerl.settings.run import LaunchSettings

# A process that has been silent for this long counts as lost, and the others end.
SILENCE_SECONDS = 30
_sharing = False


def slurm_devices(variables: Mapping[str, str]) -> list[int] | None:
    """This task's share of the GPUs that it can see. Under Slurm, JAX alone would take only one."""
    if "SLURM_LOCALID" not in variables or "JAX_LOCAL_DEVICE_IDS" in variables:
        return None
    visible = len([name for name in variables.get("CUDA_VISIBLE_DEVICES", "").split(",") if name])
    tasks = -(-int(variables.get("SLURM_NTASKS", 1)) // int(variables.get("SLURM_NNODES", 1)))
    if "SLURM_GPUS_PER_TASK" in variables or visible < tasks:  # It sees only its own.
        return list(range(visible)) or None
    first = int(variables["SLURM_LOCALID"]) * (visible // tasks)
    return list(range(first, first + visible // tasks))


@contextmanager
def joined(settings: LaunchSettings) -> Iterator[None]:
    """Connect, if `settings` ask for it. Otherwise this process works alone, even in a cluster."""
    global _sharing
    if settings.distributed and not jax.distributed.is_initialized():
        # It would swallow the SIGTERM on which a run saves.
        jax.config.update("jax_enable_preemption_service", False)
        local = (settings.coordinator or "").startswith(("127.", "localhost:"))
        try:
            jax.distributed.initialize(
                settings.coordinator,
                settings.processes,
                settings.process,
                local_device_ids=slurm_devices(os.environ),
                heartbeat_timeout_seconds=SILENCE_SECONDS,
                coordinator_bind_address=settings.coordinator if local else None,
            )
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"--distributed could not start ({str(error).splitlines()[0]}). It must come "
                "before any other use of JAX, and needs --coordinator, --processes and --process "
                "outside Slurm and TPU VMs."
            ) from None
    _sharing = settings.distributed
    try:
        yield
    finally:
        _sharing = False


def count() -> int:
    return jax.process_count() if _sharing else 1


def leads() -> bool:
    return count() == 1 or jax.process_index() == 0


def own_rows(rows: int) -> np.ndarray:
    """This process's share of so many rows. Copies of the last fill the shares."""
    return padded_rows(rows, count()).reshape(count(), -1)[0 if leads() else jax.process_index()]


def _exchange(collective: Any, value: np.ndarray) -> np.ndarray:
    try:
        return np.asarray(collective(value), value.dtype)
    except (RuntimeError, ValueError) as error:
        raise RunError(
            "another process of this run has been lost. Start them all again with `resume` or "
            f"--resume-if-exists. ({str(error).splitlines()[0][:200]})"
        ) from None


def announce(message: bytes | None) -> bytes:
    """The first process's `message`, in all of them."""
    size = _exchange(multihost_utils.broadcast_one_to_all, np.array(len(message or b""), np.uint32))
    # Few lengths, because each is compiled.
    buffer = np.zeros(max(1024, 1 << int(size).bit_length()), np.uint8)
    buffer[: len(message or b"")] = np.frombuffer(message or b"", np.uint8)
    return _exchange(multihost_utils.broadcast_one_to_all, buffer)[:size].tobytes()


def _exchange_tree(collective: Any, tree: Any) -> Any:
    """Its arrays travel as one row of bytes. Each comes back with a first axis of senders."""
    leaves, structure = jax.tree.flatten(jax.device_get(tree))
    sent = [np.ascontiguousarray(leaf).reshape(-1).view(np.uint8) for leaf in leaves]
    rows = np.atleast_2d(_exchange(collective, np.concatenate(sent)))
    parts = np.split(rows, np.cumsum([len(part) for part in sent])[:-1], axis=1)
    arrays = [
        part.copy().view(leaf.dtype).reshape(len(rows), *leaf.shape)
        for part, leaf in zip(parts, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, arrays)


def from_first(tree: Any) -> Any:
    """The first process's arrays, in all of them."""
    sent = _exchange_tree(multihost_utils.broadcast_one_to_all, tree)
    return jax.tree.map(lambda leaf: leaf[0, ...], sent)


def gather(share: Any, rows: int) -> Any:
    """All `rows` of a tree of which each process has its `own_rows`."""
    shares = _exchange_tree(multihost_utils.process_allgather, share)
    return jax.tree.map(lambda leaf: np.concatenate(leaf)[:rows], shares)
