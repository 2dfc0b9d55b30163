"""Converts array-like arguments to arrays of finite numbers, with as few copies as possible."""

import math
import reprlib
from contextlib import suppress
from decimal import Decimal
from numbers import Complex, Integral, Real
from typing import Any

import numpy as np
from array_api_compat import (
    array_namespace,
    is_array_api_obj,
    is_cupy_array,
    is_jax_array,
    is_torch_array,
)

from hadamard.backend import Backend, RowIndices
from hadamard.program import Array, Namespace

_BLOCK_ELEMENTS = 1 << 17  # elements checked at once, so that the second pass reads them from cache
_MAX_FAST_PATH_SIZE = 4096  # below this many elements, one dot product proves finiteness
_REAL_TYPES = (Real, Decimal, np.bool_)
_MAX_VALUES = {dtype: float(np.finfo(dtype).max) for dtype in ("float32", "float64")}
_DTYPE_KIND_NAMES = {"M": "dates", "m": "durations", "V": "records"}


def convert_to_array(value: Any, name: str, backend: Backend) -> Array:
    """Return `value` as a real NumPy array, or as a backend array if the backend can import it."""
    if type(value) is np.ndarray and value.dtype.kind in "fiub":
        return value
    if backend.can_import(value):
        _check_dense(value, name)
        value = backend.import_array(_prepare_tensor(value) if is_torch_array(value) else value)
    if backend.is_native_array(value):
        xp = array_namespace(value)
        if xp.isdtype(value.dtype, "complex floating"):
            raise TypeError(f"{name} contains complex numbers. Split them into two real columns.")
        return value
    array = convert_to_numpy(value, name)
    if array.dtype == object:
        return _convert_object_array(array, name)
    if array.dtype.kind in "fiub":
        return array
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):  # such as bfloat16
        return array.astype(np.float32)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} contains complex numbers. Split them into two real columns.")
    description = _DTYPE_KIND_NAMES.get(array.dtype.kind, "text")
    raise TypeError(
        f"{name} contains {description} (dtype {array.dtype}), not real numbers. "
        "Encode it as numbers first."
    )


def is_sparse(value: object) -> bool:
    """Return whether `value` is a SciPy sparse array or matrix."""
    return type(value).__module__.startswith("scipy.sparse")


def copy_to_host(array: Array, backend: Backend) -> Array:
    """Return a result of `convert_to_array` as a NumPy array. A NumPy array is not copied."""
    return backend.to_numpy(array) if backend.is_native_array(array) else array


def copy_rows_to_host(array: Array, row_indices: RowIndices, backend: Backend) -> Array:
    """Return `array[row_indices]` as a NumPy array, which may be a view, or as a sparse array."""
    xp = np if is_sparse(array) else get_namespace(array)
    if type(row_indices) is range:
        selected_rows = array[row_indices.start : row_indices.stop : row_indices.step, ...]
    elif xp is np:
        selected_rows = array[row_indices]
    else:
        selected_rows = xp.take(array, xp.asarray(row_indices), axis=0)
    return copy_to_host(selected_rows, backend)


def convert_to_numpy(value: Any, name: str) -> Array:
    """Return `value` as a NumPy array of any dtype. `name` is the argument's name, for errors."""
    # NumPy would silently drop the masks of a list of masked rows.
    first_item = value[0] if isinstance(value, list | tuple) and value else value
    if isinstance(first_item, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array. Fill it or drop its masked rows first.")
    _check_dense(value, name)
    if is_torch_array(value):
        return _prepare_tensor(value).numpy(force=True)
    if is_cupy_array(value):
        return value.get()
    if is_jax_array(value):
        import jax

        with jax.transfer_guard_device_to_host("allow"):
            return np.asarray(value)
    has_dlpack = hasattr(value, "__dlpack__")
    if has_dlpack and not hasattr(value, "__array__"):
        return np.from_dlpack(value, device="cpu")
    try:
        return np.asarray(value)
    except (TypeError, RuntimeError, ValueError) as error:
        if has_dlpack:  # an array on a device rejects an implicit copy
            return np.from_dlpack(value, device="cpu")
        if isinstance(error, ValueError):
            raise ValueError(
                f"{name} is not rectangular: its rows differ in length. Pad them to one length."
            ) from error
        raise


def _check_dense(value: Any, name: str) -> None:
    is_sparse_tensor = is_torch_array(value) and "sparse" in str(value.layout)
    if is_sparse_tensor or hasattr(type(value), "nnz") or hasattr(type(value), "nse"):
        raise TypeError(f"{name} is sparse. Make it dense first, for example with .toarray().")


def _prepare_tensor(tensor: Any) -> Any:
    """Detach a PyTorch tensor, and convert it to a dtype that other libraries support."""
    is_low_precision = tensor.is_floating_point() and tensor.element_size() < 4  # such as bfloat16
    if is_low_precision:
        tensor = tensor.float()
    return tensor.detach()


def _convert_object_array(array: Array, name: str) -> Array:
    """Convert to int64 or float64. Integers stay integers, because they may be class indices."""
    item_types = set(map(type, array.flat))
    if not all(issubclass(item_type, _REAL_TYPES) for item_type in item_types):
        raise _create_non_real_error(array, name)
    if all(issubclass(item_type, Integral | np.bool_) for item_type in item_types):
        with suppress(OverflowError):
            return array.astype(np.int64)
    with suppress(OverflowError):
        return array.astype(np.float64)
    raise ValueError(f"{name} contains a number too large for float64. Rescale it.")


def _create_non_real_error(array: Array, name: str) -> TypeError:
    """Describe the first item of the object array `array` that is not a real number."""
    index, item = next(
        (index, item) for index, item in np.ndenumerate(array) if not isinstance(item, _REAL_TYPES)
    )
    item_text = reprlib.repr(item) + _format_location(index)
    if isinstance(item, str | bytes):
        problem = f"contains text: {item_text}. Encode it as numbers first."
    elif isinstance(item, Complex):
        problem = f"contains complex numbers: {item_text}. Split them into two real columns."
    elif array.ndim == 0:
        problem = f"must be an array, a list or a data frame, not {item_text}."
    elif np.ndim(item):
        problem = f"contains a sequence, {item_text}. Put each number in a separate column."
    else:
        problem = f"contains {item_text}, not a real number. Impute it, or drop its row."
    return TypeError(f"{name} {problem}")


def get_namespace(array: Array) -> Namespace:
    """Return the Array API namespace of `array`."""
    return np if type(array) is np.ndarray else array_namespace(array)


def convert_to_namespace(reference: object, array: Array, backend: Backend) -> Array:
    """Convert a loop's result to the array library of `reference`, or to NumPy if it has none."""
    if type(array) is not np.ndarray:
        if backend.is_native_array(reference):
            return array
        if not backend.can_import(reference):
            array = backend.to_numpy(array)
        elif not is_jax_array(array):
            return array_namespace(reference).from_dlpack(array)
    if isinstance(reference, np.ndarray) or not is_array_api_obj(reference):
        return array
    if is_jax_array(reference):
        return _shard_rows_like(reference, array)
    return array_namespace(reference).asarray(array, device=getattr(reference, "device", None))


def _shard_rows_like(reference: Any, array: Array) -> Array:
    """Return `array` on the devices of the JAX array `reference`, with only its rows sharded."""
    import jax

    sharding = reference.sharding
    target: Any
    if isinstance(sharding, jax.NamedSharding):
        has_same_rows = reference.shape[:1] == array.shape[:1]  # a vector may be one row
        row_axes = tuple(sharding.spec)[:1] if has_same_rows else ()
        target = jax.NamedSharding(sharding.mesh, jax.P(*row_axes))  # type: ignore[no-untyped-call]
    else:
        target = reference.addressable_shards[0].device if reference.committed else None
    with jax.transfer_guard_host_to_device("allow"):
        return jax.device_put(array, target)


def check_finite(array: Array, name: str, dtype: str, first_row: int = 0) -> None:
    """Raise ValueError for NaN, infinity, or a value that would overflow `dtype`.

    The message numbers the rows from `first_row`.
    """
    max_value = _MAX_VALUES[dtype]
    xp = np if type(array) is np.ndarray else array_namespace(array)
    if xp is np:
        if array.dtype.kind != "f":
            return
        if array.size < _MAX_FAST_PATH_SIZE and float(np.vdot(array, array)) < max_value:
            return
    elif not xp.isdtype(array.dtype, "real floating"):
        return
    if not array.ndim:
        array = xp.reshape(array, (1,))
    row_count = block_rows = array.shape[0]
    if xp is np:
        block_rows = max(1, _BLOCK_ELEMENTS // math.prod(array.shape[1:]))
    for start in range(0, row_count, block_rows):
        block = array[start : start + block_rows, ...]
        if not _is_within_limit(xp, block, max_value):
            raise _create_non_finite_error(block, first_row + start, name, dtype)


def _create_non_finite_error(block: Array, first_row: int, name: str, dtype: str) -> ValueError:
    """Describe the first invalid value in `block`, which starts at row `first_row` of `name`."""
    xp = get_namespace(block)
    limit = min(_MAX_VALUES[dtype], float(xp.finfo(block.dtype).max))
    is_invalid = ~(xp.abs(block) <= limit)
    index = tuple(int(axis_indices[0]) for axis_indices in xp.nonzero(is_invalid))
    value = float(block[index])
    location = _format_location((first_row + index[0], *index[1:]))
    if math.isfinite(value):
        return ValueError(
            f"{name} contains {value:.3g}{location}, which is too large for {dtype}. "
            'Rescale it, or use dtype="float64".'
        )
    value_text = "NaN" if math.isnan(value) else "infinity"
    return ValueError(
        f"{name} contains {value_text}{location}. Impute such values, or drop their rows."
    )


def _is_within_limit(xp: Namespace, array: Array, limit: float) -> bool:
    """Return whether `array` contains no NaN, and no value whose magnitude exceeds `limit`."""
    if xp is not np:
        if not xp.all(xp.isfinite(array)):  # `min` and `max` may drop a NaN between shards
            return False
        if float(xp.finfo(array.dtype).max) <= limit:
            return True
    return -limit <= float(xp.min(array)) <= float(xp.max(array)) <= limit


def _format_location(index: tuple[int, ...]) -> str:
    """Return text such as " at row 5, column 2", or "" for the index of a scalar."""
    parts = [f"{axis} {i}" for axis, i in zip(("row", "column"), index, strict=False)]
    return f" at {', '.join(parts)}" if parts else ""
