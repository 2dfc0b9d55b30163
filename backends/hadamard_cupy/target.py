"""The properties of a GPU, and the resources of one kernel, that generated code depends on."""

from typing import NamedTuple

THREADS = 256  # in every block
WARP_THREADS = 32


class Target(NamedTuple):
    compute_capability: int  # 90 for sm_90
    multiprocessor_count: int
    shared_limit: int  # bytes of shared memory that one block may use

    def count_tf32_products(self, dtype: str, precision: str) -> int:
        """The TF32 products that replace one staged product, or 0 for scalar multiply-adds."""
        if dtype != "float32" or self.compute_capability < 80:
            return 0
        if precision == "fast":
            return 1
        # On other GPUs TF32 has at most twice the throughput of float32, so three are slower.
        has_fast_tf32 = self.compute_capability == 80 or 90 <= self.compute_capability < 110
        return 3 if has_fast_tf32 else 0


class Resources(NamedTuple):
    """What the tasks of one network may use."""

    block_count: int
    scratch_limit: int  # elements of shared memory for one tile
    itemsize: int
    tf32_products: int


def round_up_to_power_of_two(length: int) -> int:
    return 1 << (length - 1).bit_length()
