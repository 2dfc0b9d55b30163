"""Runs jobs, sequentially or in lockstep, and groups the chunks that can share a launch."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing, suppress
from typing import Any

from hadamard.backend.chunks import Chunk, Job, Result


def run_in_groups(
    chunks: Sequence[Chunk],
    get_key: Callable[[Chunk], Hashable],
    run_group: Callable[[list[Chunk]], Sequence[Result]],
) -> list[Result]:
    """Call `run_group` for each set of chunks with equal keys. Return the results in order."""
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, chunk in enumerate(chunks):
        groups[get_key(chunk)].append(index)
    results: dict[int, Result] = {}
    for indices in groups.values():
        group_results = run_group([chunks[index] for index in indices])
        results.update(zip(indices, group_results, strict=True))
    return [results[index] for index in range(len(chunks))]


def run_chunk(chunk: Chunk) -> Result:
    """Call `chunk.loop` with the arguments in `chunk`."""
    return chunk.loop(chunk.state, chunk.data, chunk.row_indices, chunk.scalar_table)


def run_job(job: Job) -> None:
    """Run the chunks of `job` until it finishes. Close `job` if a chunk raises."""
    with closing(job), suppress(StopIteration):
        chunk = next(job)
        while True:
            chunk = job.send(run_chunk(chunk))


def run_in_lockstep(
    jobs: Sequence[Job], run_chunks: Callable[[list[Chunk]], Sequence[Result]]
) -> None:
    """Call `run_chunks` with the next chunk of every unfinished job, until all have finished."""
    results: dict[Job, Any] = dict.fromkeys(jobs)
    while True:
        chunks = {}
        for job, result in results.items():
            with suppress(StopIteration):
                chunks[job] = job.send(result)
        if not chunks:
            return
        results = dict(zip(chunks, run_chunks(list(chunks.values())), strict=True))
