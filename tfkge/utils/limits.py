"""Resource limits. A job that exceeds them is rejected before the system kills it."""

import math
import os
import sys
from pathlib import Path

from tfkge.utils.errors import Message, ParameterError, UserError

MAX_IDS = 2**31 - 1  # ids are int32 in training and in every export


def get_memory_limit() -> int:
    """Returns the least of the physical memory, the cgroup's limit and the process's rlimits."""
    import psutil  # slow to import, and prediction does not need it

    limits = [psutil.virtual_memory().total]
    if (cgroup_limit := _read_cgroup_limit("memory.max")).isdigit():
        limits.append(int(cgroup_limit))
    if sys.platform != "win32":
        import resource

        limits += [resource.getrlimit(x)[0] for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(limit for limit in limits if limit > 0)  # RLIM_INFINITY is -1 on Linux


def count_usable_cores() -> int:
    """Counts the cores that this process may use. TF_NUM_INTRAOP_THREADS lowers the number."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota, _, period = _read_cgroup_limit("cpu.max").partition(" ")
    quota_cores = math.ceil(int(quota) / int(period)) if quota.isdigit() else 0
    return min(
        filter(None, [cores or 1, quota_cores, int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0))])
    )


def _read_cgroup_limit(name: str) -> str:
    path = Path("/sys/fs/cgroup", name)
    return path.read_text().strip() if path.exists() else ""


def validate_memory(required_bytes: float, job: str, remedy: str | Message) -> None:
    if required_bytes > get_memory_limit():
        raise ParameterError(
            "{} needs about {:,.1f} GB of memory, and this process may use {:,.1f} GB. {}",
            *(job, required_bytes / 1e9, get_memory_limit() / 1e9, remedy),
        )


def validate_id_count(count: int, kind: str) -> None:
    if count > MAX_IDS:
        raise UserError(f"{count:,} {kind} are more than the limit of {MAX_IDS:,} (int32 ids).")
