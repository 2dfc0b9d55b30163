"""The devices across which a network's batches are sharded.

Data parallelism is expressed through shardings alone: XLA inserts the all-reduce operations.
"""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hadamard.program import Array, Arrays

_MESH_AXIS = "rows"


@dataclass(frozen=True)
class Devices:
    """The devices that train one network, in one or more processes."""

    jax_devices: tuple[Any, ...]

    @cached_property
    def primary_device(self) -> Any:
        """This process's first device. It stores the state, and runs read-only programs."""
        return next(
            device for device in self.jax_devices if device.process_index == jax.process_index()
        )

    @cached_property
    def is_multi_device(self) -> bool:
        return len(self.jax_devices) > 1

    @cached_property
    def is_multi_process(self) -> bool:
        return len({device.process_index for device in self.jax_devices}) > 1

    @cached_property
    def is_cpu(self) -> bool:
        return self.primary_device.platform == "cpu"

    @cached_property
    def replicated_sharding(self) -> NamedSharding:
        mesh = Mesh(np.array(self.jax_devices), (_MESH_AXIS,))
        return NamedSharding(mesh, PartitionSpec())  # type: ignore[no-untyped-call]

    def get_batch_sharding(self, batch_axis: int) -> NamedSharding:
        """Return the sharding that partitions `batch_axis` equally among the devices."""
        spec = PartitionSpec(*[None] * batch_axis, _MESH_AXIS)  # type: ignore[no-untyped-call]
        return NamedSharding(self.replicated_sharding.mesh, spec)

    def replicate_arrays(self, values: Arrays) -> dict[str, Array]:
        """Copy the NumPy arrays in `values` to every device."""
        return {
            name: jax.make_array_from_callback(
                value.shape, self.replicated_sharding, value.__getitem__
            )
            for name, value in values.items()
        }

    def check_equal_across_processes(self, description: str, arrays: Iterable[Array]) -> None:
        """Raise ValueError in every process if the NumPy `arrays` differ between processes."""
        if not self.is_multi_process:
            return
        checksum = 0
        for array in arrays:
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        if np.any(multihost_utils.process_allgather(np.uint32(checksum)) != checksum):
            raise ValueError(
                f"The processes disagree about {description}. Pass the same seed to Network in "
                "every process (seed=None differs between them), and the same arguments to fit."
            )


def choose_devices(devices_argument: Any) -> Devices:
    """Validate and resolve the `devices` argument of `Network`."""
    if devices_argument is None:
        return Devices((jax.device_put(0).device,))
    if isinstance(devices_argument, str):
        if devices_argument != "all":
            raise ValueError(
                f'devices must be "all" or a list of JAX devices, not {devices_argument!r}.'
            )
        return Devices(tuple(jax.devices()))
    if isinstance(devices_argument, Iterable):
        jax_devices = tuple(devices_argument)
    else:
        jax_devices = (devices_argument,)
    if not all(isinstance(device, jax.Device) for device in jax_devices):
        raise TypeError(
            f'devices must be "all" or a list such as jax.devices()[:2], not {devices_argument!r}.'
        )
    if not jax_devices or len(set(jax_devices)) < len(jax_devices):
        raise ValueError(
            f"devices must contain at least one device and no duplicates, not {list(jax_devices)}."
        )
    platforms = {device.platform for device in jax_devices}
    if len(platforms) > 1:
        raise ValueError(f"devices must all have the same platform, not {sorted(platforms)}.")
    process_indices = {device.process_index for device in jax_devices}
    if process_indices != {jax.process_index()} and len(process_indices) < jax.process_count():
        raise ValueError(
            "devices must all be local to this process, or include a device of every process, "
            f"but they belong to processes {sorted(process_indices)} of {jax.process_count()}."
        )
    return Devices(jax_devices)
