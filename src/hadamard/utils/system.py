"""The memory and CPU limits of this process."""

__lazy_modules__ = ["psutil", "threadpoolctl"]

import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import threadpoolctl

from hadamard.utils.indexing import ceil_div

# The files that hold a cgroup's CPU quota and period, in cgroup v2 and in cgroup v1.
_CPU_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


@cache
def get_memory_limit(root: Path = Path("/")) -> int:
    """Return the minimum of the physical memory and the cgroup memory limits, in bytes."""
    limits = [psutil.virtual_memory().total]
    for cgroup in _list_cgroups("memory", root / "proc/self/cgroup", root / "sys/fs/cgroup"):
        for file_name in ("memory.max", "memory.limit_in_bytes"):
            # Without a limit, the file is absent or contains "max".
            with suppress(OSError, ValueError):
                limits.append(int((cgroup / file_name).read_text()))
    return min(limits)


def count_usable_cores() -> int:
    """Return the minimum of the CPU affinity, the cgroup CPU quota and the BLAS thread limit."""
    # `os.process_cpu_count` requires Python 3.13.
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    blas_limits = SERIAL_BLAS.get_limits()
    return min(filter(None, (cpu_count or 1, _get_process_cpu_quota(), *blas_limits)))


class _SerialBlas:
    """A context manager that limits BLAS to one thread. Several threads may be inside it at once.

    BLAS's workers spin after each call, which slows down the kernels that follow. When the cores
    are contended, they make a factorization up to 100 times slower.
    """

    def __init__(self) -> None:
        self._lock, self._user_count = threading.Lock(), 0
        self._original_limits: list[int] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                self._original_limits = self._read_limits()
                for library in _get_blas_libraries():
                    library.set_num_threads(1)
            self._user_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                for library, limit in zip(
                    _get_blas_libraries(), self._original_limits, strict=True
                ):
                    library.set_num_threads(limit)

    def get_limits(self) -> list[int]:
        """Return each BLAS library's thread limit outside this context manager."""
        return self._original_limits if self._user_count else self._read_limits()

    @staticmethod
    def _read_limits() -> list[int]:
        return [library.num_threads for library in _get_blas_libraries()]


SERIAL_BLAS = _SerialBlas()


def read_cpu_quota(cgroup_file: Path, root: Path) -> int | None:
    """Return the smallest CPU quota of a cgroup and its ancestors in cores, or None if unlimited.

    `cgroup_file` has the format of /proc/self/cgroup, and `root` is the cgroup mount point.
    """
    core_counts = []
    for cgroup in [root, root / "cpu", *_list_cgroups("cpu", cgroup_file, root)]:
        for file_names in _CPU_QUOTA_FILES:
            with suppress(OSError):
                contents = [(cgroup / file_name).read_text() for file_name in file_names]
                quota, period = " ".join(contents).split()
                if quota.isdigit():
                    core_counts.append(ceil_div(int(quota), int(period)))
    return min(core_counts, default=None)


def _list_cgroups(controller: str, cgroup_file: Path, root: Path) -> list[Path]:
    """Return the directories of the process's cgroup and its ancestors, for cgroup v1 and v2."""
    directories = []
    with suppress(OSError):
        for line in cgroup_file.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                relative_path = Path(name.lstrip("/"))
                for path in (relative_path, *relative_path.parents):
                    directories.append(root / controllers / path)
    return directories


@cache
def _get_blas_libraries() -> list[Any]:
    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


@cache
def _get_process_cpu_quota() -> int | None:
    return read_cpu_quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
