"""A network's arrays. Training donates a copy of them, so they remain valid as a snapshot."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from hadamard.program import Array, Arrays
from hadamard_jax.devices import Devices


class JaxState:
    def __init__(self, arrays: Arrays, replicas: Arrays | None = None) -> None:
        self._arrays = arrays
        self._replicas = replicas

    @property
    def arrays(self) -> Arrays:
        """The arrays on the primary device."""
        return self._arrays

    def fetch(self, names: Iterable[str]) -> dict[str, Array]:
        arrays = self.arrays
        return {name: np.array(arrays[name]) for name in names}

    def get_replicated_arrays(self, devices: Devices) -> Arrays:
        """Return the arrays, replicated on all of `devices`."""
        if not devices.is_multi_device:
            return self.arrays
        if self._replicas is None:
            values = self.fetch(sorted(self.arrays))
            devices.check_equal_across_processes("the network's weights", values.values())
            self._replicas = devices.replicate_arrays(values)
        return self._replicas

    def replace_arrays(self, new_arrays: Arrays, devices: Devices) -> "JaxState":
        """Return a state with the entries of `new_arrays`, which are replicated on `devices`."""
        arrays = {**self.get_replicated_arrays(devices), **new_arrays}
        if not devices.is_multi_device:
            return JaxState(arrays)
        local_arrays = {
            name: _get_local_shard(array, devices.primary_device)
            for name, array in new_arrays.items()
        }
        return JaxState({**self.arrays, **local_arrays}, replicas=arrays)


@jax.jit
def copy_arrays(arrays: Arrays) -> Arrays:
    return jax.tree.map(jnp.copy, arrays)


def _get_local_shard(array: Array, device: object) -> Array:
    return next(shard.data for shard in array.addressable_shards if shard.device == device)
