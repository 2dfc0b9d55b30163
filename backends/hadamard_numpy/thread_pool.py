"""Worker threads, which sleep between launches. A launch completes even if no worker wakes."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

from hadamard_numpy.forking import register_fork_lock


@dataclass(slots=True)
class WorkRequest:
    """Asks workers to call `function(arguments_address, thread_index)`."""

    function: Callable[[int, int], None]
    arguments_address: int
    # The objects whose memory `function` accesses. The submitter sets this to None when the work is
    # complete, so that requests still queued on a busy machine are skipped and retain no arrays.
    keep_alive: tuple[object, ...] | None


class ThreadPool:
    """Unlike `ThreadPoolExecutor`, it creates no futures, and it stops its threads at a fork."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        # Each entry is a request and a thread index, or None to stop one worker.
        self._queue: SimpleQueue[tuple[WorkRequest, int] | None] = SimpleQueue()
        self._lock = threading.RLock()
        # Threads do not survive a fork, and Python warns if any is alive during one.
        register_fork_lock(self._lock, self._stop_workers)

    def submit_request(self, request: WorkRequest, worker_count: int) -> None:
        """Queue `request` once for each thread index from 1 to `worker_count`."""
        with self._lock:
            while len(self._threads) < worker_count:
                thread = threading.Thread(target=self._run_worker, name="hadamard", daemon=True)
                thread.start()
                self._threads.append(thread)
            for thread_index in range(1, worker_count + 1):
                self._queue.put((request, thread_index))

    def _run_worker(self) -> None:
        for request, thread_index in iter(self._queue.get, None):
            _run_request(request, thread_index)

    def _stop_workers(self) -> None:
        for _ in self._threads:
            self._queue.put(None)
        while self._threads:
            self._threads.pop().join()


def _run_request(request: WorkRequest, thread_index: int) -> None:
    keep_alive = request.keep_alive  # this reference must last until the call returns
    if keep_alive is not None:
        request.function(request.arguments_address, thread_index)


THREAD_POOL = ThreadPool()
