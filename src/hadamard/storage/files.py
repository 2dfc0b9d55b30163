"""Saves and loads a network as one safetensors file."""

__lazy_modules__ = ["concurrent.futures"]

import concurrent.futures
import hashlib
import json
import os
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from hadamard.program import Array, Arrays, Namespace
from hadamard.runtime.engine import Engine
from hadamard.storage.atomic import open_atomically, sync_file
from hadamard.storage.checkpoint import (
    SerializedNetwork,
    check_version,
    read_checkpoint,
    write_checkpoint,
)
from hadamard.storage.custom_objects import CustomObjects
from hadamard.utils.indexing import round_up
from hadamard.utils.system import get_memory_limit

_FORMAT = "hadamard"
_ARRAY_DTYPES = {"float32": "F32", "float64": "F64", "uint32": "U32"}
_MIN_CONCURRENT_BYTES = 1 << 20  # from this size, hashing outlasts a thread and a second `fsync`
_COPIES_DURING_LOAD = 2  # peak memory, as a multiple of the file size


def save(engine: Engine, path: str | os.PathLike[str]) -> None:
    # Every process takes part in fetching, which may gather from all of them.
    serialized = write_checkpoint(engine, CustomObjects())
    if engine.backend.is_primary_process:
        write_file(serialized, path)


def write_file(serialized: SerializedNetwork, path: str | os.PathLike[str]) -> None:
    """Write the format directly: the safetensors library would copy the arrays twice."""
    # The format requires aligned arrays with no gaps, so the widest dtype comes first.
    items = sorted(serialized.arrays.items(), key=lambda item: (-item[1].itemsize, item[0]))
    arrays = {name: _convert_to_file_layout(array) for name, array in items}
    hash_content = partial(compute_digest, serialized.description, arrays)
    with open_atomically(path) as file:
        file.seek(len(_encode_header(serialized, arrays, compute_digest("", {}))))
        if sum(array.nbytes for array in arrays.values()) < _MIN_CONCURRENT_BYTES:
            file.writelines(arrays.values())
            digest = hash_content()
        else:
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                future = pool.submit(hash_content)
                file.writelines(arrays.values())
                sync_file(file)
                digest = future.result()
        file.seek(0)
        file.write(_encode_header(serialized, arrays, digest))


def _encode_header(serialized: SerializedNetwork, arrays: Arrays, digest: str) -> bytes:
    """The header's length does not depend on the value of `digest`."""
    metadata = {
        "format": _FORMAT,
        "version": serialized.version,
        "network": serialized.description,
        "digest": digest,
    }
    header: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, array in arrays.items():
        dtype, offsets = _ARRAY_DTYPES[array.dtype.name], (offset, offset + array.nbytes)
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        offset += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(round_up(len(text), 8))
    return len(text).to_bytes(8, "little") + text


def _convert_to_file_layout(array: Array) -> Array:
    return np.asarray(array, array.dtype.newbyteorder("<"), order="C")


def load(
    path: str | os.PathLike[str], backend: str | Namespace, custom: Iterable[Any], **options: Any
) -> Engine:
    """Load an engine. Each of the backend `options` that is not None overrides the saved value."""
    custom_objects = CustomObjects(custom if isinstance(custom, Iterable) else [custom])
    with open(path, "rb") as file:  # raises the standard errors for an invalid path
        required_bytes = os.fstat(file.fileno()).st_size * _COPIES_DURING_LOAD
    try:
        if required_bytes > get_memory_limit():
            raise ValueError(
                f"It needs {required_bytes / 1e9:,.1f} GB of memory, but this process may use "
                f"{get_memory_limit() / 1e9:,.1f} GB."
            )
        serialized = read_file(path)
        checkpoint = read_checkpoint(serialized.description, serialized.arrays, custom_objects)
    except ValueError as error:
        raise ValueError(f"Cannot load {os.fspath(path)}. {error}") from error
    overrides = {name: value for name, value in options.items() if value is not None}
    return checkpoint.create_engine(backend, **overrides)


def compute_digest(description: str, arrays: Arrays) -> str:
    """Return the `digest` metadata value, as docs/saving.md defines it."""
    hasher = hashlib.sha256(description.encode())
    for name in sorted(arrays):
        hasher.update(b"\0" + name.encode() + b"\0")
        hasher.update(_convert_to_file_layout(arrays[name]))
    return f"sha256:{hasher.hexdigest()}"


def read_file(path: str | os.PathLike[str]) -> SerializedNetwork:
    """Read a file, and check its format, version and digest."""
    try:
        # Opening checks the header's sizes against the file size. "pread" avoids mmap, which
        # crashes the process with SIGBUS if another process truncates the file.
        with safe_open(path, framework="np", backend="pread") as file:
            metadata = file.metadata() or {}
            names = file.keys()
            if metadata.get("format") != _FORMAT:
                raise ValueError("It is a safetensors file, but not one that Network.save wrote.")
            check_version(metadata.get("version"))
            for name in names:
                dtype = file.get_slice(name).get_dtype()
                if dtype not in _ARRAY_DTYPES.values():
                    raise ValueError(
                        f"It is corrupt: {name} has dtype {dtype}, not float32, float64 or uint32."
                    )
            arrays = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"It is corrupt, or is not a saved network ({error}).") from error
    description = metadata.get("network", "")
    if metadata.get("digest") != compute_digest(description, arrays):
        raise ValueError("It is corrupt: its content does not match its digest. Use another copy.")
    return SerializedNetwork(metadata["version"], description, arrays)
