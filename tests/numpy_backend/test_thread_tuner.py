import pytest

from hadamard_numpy.thread_tuner import ThreadCountTuner


def simulate_calls(tuner, measure_time, call_count):
    """Return the thread count of each call. `measure_time` maps a thread count to a timing."""
    thread_counts = []
    for _ in range(call_count):
        thread_count = tuner.thread_count
        tuner.record_timing(thread_count, measure_time(thread_count))
        thread_counts.append(thread_count)
    return thread_counts


@pytest.mark.parametrize("fastest_count", [1, 2, 8, 32])
def test_tuner_converges_to_fastest_thread_count_with_low_overhead(fastest_count):
    def measure_time(thread_count):
        return max(thread_count / fastest_count, fastest_count / thread_count)

    thread_counts = simulate_calls(ThreadCountTuner(32, 50_000), measure_time, 1_000)
    assert fastest_count in thread_counts[:6]
    after_warmup = thread_counts[10:]
    assert sum(map(measure_time, after_warmup)) < 1.05 * len(after_warmup)


def test_short_run_of_long_steps_never_tries_fewer_threads():
    tuner = ThreadCountTuner(2, 1e8)
    assert set(simulate_calls(tuner, lambda thread_count: 1 / thread_count, 60)) == {2}


def test_one_outlier_does_not_change_thread_count():
    tuner = ThreadCountTuner(2, 1e6)
    simulate_calls(tuner, lambda thread_count: 1 / thread_count, 3)
    simulate_calls(tuner, lambda thread_count: 100.0, 1)
    assert tuner.thread_count == 2


def test_tuner_adapts_when_fastest_thread_count_changes():
    tuner = ThreadCountTuner(2, 50_000)
    for fastest_count, slowest_count in ((1, 2), (2, 1), (1, 2)):
        timings = {fastest_count: 1.0, slowest_count: 2.0}
        thread_counts = simulate_calls(tuner, timings.get, 300)
        assert thread_counts[100:].count(fastest_count) > 190
