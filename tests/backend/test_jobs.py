"""Running jobs and grouping chunks, with loops that need no backend."""

from operator import attrgetter

import pytest

from hadamard.backend import Chunk, Result, run_chunk, run_in_groups, run_in_lockstep, run_job


def increment_state(state, data, row_indices, scalar_table, /):
    return Result(state + 1, {}, {}, True)


def negate_state(state, data, row_indices, scalar_table, /):
    return Result(-state, {}, {}, True)


def create_chunk(loop, state):
    return Chunk(loop, state, data=(), row_indices=range(0), scalar_table=None)


def create_recording_runner(calls):
    """Return a function that runs a list of chunks, and appends their states to `calls`."""

    def run_chunks(chunks):
        calls.append([chunk.state for chunk in chunks])
        return [run_chunk(chunk) for chunk in chunks]

    return run_chunks


def test_run_chunk_passes_four_positional_arguments():
    chunk = Chunk(lambda *arguments: arguments, "state", "data", "row_indices", "scalar_table")
    assert run_chunk(chunk) == ("state", "data", "row_indices", "scalar_table")


def test_run_in_groups_groups_by_key_and_preserves_result_order():
    loops = [increment_state, negate_state, increment_state, negate_state, increment_state]
    chunks = list(map(create_chunk, loops, [10, 20, 30, 40, 50]))
    calls = []
    results = run_in_groups(chunks, attrgetter("loop"), create_recording_runner(calls))
    assert calls == [[10, 30, 50], [20, 40]]
    assert [result.state for result in results] == [11, -20, 31, -40, 51]


def test_run_in_groups_makes_no_call_without_chunks():
    calls = []
    assert run_in_groups([], attrgetter("loop"), create_recording_runner(calls)) == []
    assert calls == []


@pytest.mark.parametrize("result_count", [1, 3])
def test_run_in_groups_rejects_wrong_result_count(result_count):
    chunks = [create_chunk(increment_state, 0)] * 2
    results = [run_chunk(chunks[0])] * result_count
    with pytest.raises(ValueError, match="zip"):
        run_in_groups(chunks, attrgetter("loop"), lambda group: results)


def test_run_in_lockstep_continues_until_longest_job_finishes():
    def create_job(state, chunk_count):
        for _ in range(chunk_count):
            result = yield create_chunk(increment_state, state)
            state = result.state

    calls = []
    jobs = [create_job(10, 1), create_job(20, 3), create_job(30, 0), create_job(40, 2)]
    run_in_lockstep(jobs, create_recording_runner(calls))
    assert calls == [[10, 20, 40], [21, 41], [22]]


def test_run_job_closes_job_when_loop_raises():
    def create_job():
        yield create_chunk(increment_state, state=None)

    job = create_job()
    with pytest.raises(TypeError):
        run_job(job)
    assert job.gi_frame is None
