"""The backend protocol, the unfused backend, and backend selection."""

from hadamard.backend.chunks import Chunk, Job, Loop, Result, RowIndices, State, to_index_array
from hadamard.backend.direct import DirectBackend
from hadamard.backend.epoch_order import FEISTEL_ROUNDS, MAX_SORT_SHUFFLE_ROWS, EpochOrder
from hadamard.backend.jobs import run_chunk, run_in_groups, run_in_lockstep, run_job
from hadamard.backend.protocol import Backend, Combination, Options, Transform
from hadamard.backend.selection import choose_backend

__all__ = [
    "FEISTEL_ROUNDS",
    "MAX_SORT_SHUFFLE_ROWS",
    "Backend",
    "Chunk",
    "Combination",
    "DirectBackend",
    "EpochOrder",
    "Job",
    "Loop",
    "Options",
    "Result",
    "RowIndices",
    "State",
    "Transform",
    "choose_backend",
    "run_chunk",
    "run_in_groups",
    "run_in_lockstep",
    "run_job",
    "to_index_array",
]
