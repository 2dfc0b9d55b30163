"""Finds the fastest thread count for training by timing real calls.

A training step moves its weights between the caches of different cores. That cost differs
severalfold between machines, and varies over time on a virtual machine, so a static cost model
cannot predict it.
"""

# At each call, the time estimate of an adjacent thread count decays by this factor, so that it is
# eventually retried. A count that was twice as slow is retried after 69 calls if it is lower, and
# after 28 if it is higher.
_RETRY_DECAY_DOWN = 0.99
_RETRY_DECAY_UP = 0.975
# Maximum growth per call of the time estimate for the current thread count. It limits the effect of
# one outlier.
_MAX_SLOWDOWN_RATIO = 1.15
# Cycles per thread and phase at which half as many threads are initially assumed to be as fast.
_BREAK_EVEN_CYCLES = 100_000


class ThreadCountTuner:
    """Chooses among `max_threads`, half of it, and so on down to 1. No result depends on it."""

    def __init__(self, max_threads: int, cycles_per_phase: float) -> None:
        self.candidates = [max_threads >> shift for shift in range(max_threads.bit_length())]
        self._cycles_per_phase = cycles_per_phase
        self._estimates: dict[int, float] = {}  # seconds per cycle, by index in `candidates`
        self._current_index = 0
        self._previous_index = -1

    @property
    def thread_count(self) -> int:
        return self.candidates[self._current_index]

    def record_timing(self, thread_count: int, seconds_per_cycle: float) -> None:
        """Update the estimates with one call's timing, and choose the next thread count."""
        estimates = self._estimates
        index = self.candidates.index(thread_count)
        if index == self._previous_index:
            estimates[index] = min(seconds_per_cycle, estimates[index] * _MAX_SLOWDOWN_RATIO)
        else:
            estimates[index] = seconds_per_cycle
        if thread_count > 1:
            thread_cycles = self._cycles_per_phase / thread_count
            prior = seconds_per_cycle * 2 * thread_cycles / (thread_cycles + _BREAK_EVEN_CYCLES)
            estimates.setdefault(index + 1, prior)
        neighbors = [neighbor for neighbor in (index - 1, index + 1) if neighbor in estimates]
        for neighbor in neighbors:
            estimates[neighbor] *= _RETRY_DECAY_DOWN if neighbor > index else _RETRY_DECAY_UP
        self._previous_index = index
        self._current_index = min([index, *neighbors], key=estimates.__getitem__)
