"""The memory and cores that this process may use."""

import os
from pathlib import Path

import psutil

from jaxsaerl.base.errors import InputError
from jaxsaerl.runtime import hardware

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _cgroup_limits(*names: str) -> list[list[int]]:
    """The numbers in each of these files that bounds this process's container or cluster job."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    limits = []
    for line in lines:
        _, controller, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for file in (_CGROUPS / controller / p / n for p in (own, *own.parents) for n in names):
            try:
                limits.append([int(word) for word in file.read_text().split()])
            except (OSError, ValueError):  # No such file, or "max".
                continue
    return limits


def usable_cores() -> int:
    """Cores that this job was given, which may be fewer than the machine has."""
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # The first version of cgroups has a file for each number, and -1 for no quota.
    older = zip(
        _cgroup_limits("cpu.cfs_quota_us"), _cgroup_limits("cpu.cfs_period_us"), strict=False
    )
    pairs = [*_cgroup_limits("cpu.max"), *(quota + period for quota, period in older)]
    quotas = [-(-quota // period) for quota, period in pairs if quota > 0]
    return min([own or 1, *quotas])


def host_bytes() -> int:
    """Main memory, or the job's share of it."""
    limits = _cgroup_limits("memory.max", "memory.limit_in_bytes")
    if hasattr(psutil, "RLIMIT_AS") and (cap := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append([cap])  # ulimit -v
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def device_bytes() -> int:
    """Memory of one device."""
    return (hardware.devices()[0].memory_stats() or {}).get("bytes_limit") or host_bytes()


class TooLargeError(InputError):
    """The settings need more memory than there is."""


def require(needs: dict[str, float], available: int) -> None:
    """Refuse needs (bytes, by a phrase that says what to lower) that exceed `available`."""
    if sum(needs.values()) > available:
        largest = max(needs, key=needs.__getitem__)
        raise TooLargeError(
            f"this needs about {sum(needs.values()) / 1e9:,.1f} GB of memory, and there is "
            f"{available / 1e9:,.1f} GB. The largest part, {needs[largest] / 1e9:,.1f} GB, is "
            f"{largest}."
        )


def share_of_device(needs: dict[str, float]) -> float:
    """`require` them of one device, and return the share of it that they take."""
    require(needs, device_bytes())
    return sum(needs.values()) / device_bytes()
