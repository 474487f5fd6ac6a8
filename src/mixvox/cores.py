"""Counts the CPU cores available to this process, which is the default number of threads or workers."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


def count_usable_cores() -> int:
    """Return the number of cores in the affinity mask, or the CPU quota rounded up if that is lower.

    The affinity mask does not reflect a Linux container's quota, and workers beyond the quota only use more memory.
    """
    return max(1, math.ceil(min(os.process_cpu_count() or 1, read_cpu_quota(Path("/")))))


@cache
def read_cpu_quota(root: Path) -> float:
    """Return the lowest CPU quota, in cores, of this process's cgroups and their ancestors. It may be infinite.

    `root` is the directory that contains proc/ and sys/.
    """
    quotas = [math.inf]
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group_name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            group = PurePosixPath(group_name.lstrip("/"))
            # A cgroup v2 line lists no controllers.
            file_names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            # In a container, the process's own group may be mounted as the root.
            for ancestor in (group, *group.parents):
                directory = root / "sys/fs/cgroup" / controllers / ancestor
                with suppress(OSError, ValueError):  # an unlimited quota is "max" in v2, and -1 in v1
                    text = " ".join((directory / file_name).read_text() for file_name in file_names)
                    quota_us, period_us = map(int, text.split())
                    quotas += [quota_us / period_us] if quota_us > 0 else []
    return min(quotas)
