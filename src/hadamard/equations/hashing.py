"""Counter-based random bits, so that every backend generates the same dropout masks."""

from hadamard.program import Array, Namespace


def mix_bits(xp: Namespace, bits: Array) -> Array:
    """Apply MurmurHash3's finalizer, a bijection of uint32 with full avalanche."""
    bits = (bits ^ (bits >> 16)) * xp.asarray(0x85EBCA6B, dtype=xp.uint32)
    bits = (bits ^ (bits >> 13)) * xp.asarray(0xC2B2AE35, dtype=xp.uint32)
    return bits ^ (bits >> 16)


def generate_random_bits(xp: Namespace, key: Array, shape: tuple[int, int]) -> Array:
    """Return a uniform uint32 for each element, from its indices and a uniformly random `key`."""
    row_indices, column_indices = (xp.arange(length, dtype=xp.uint32) for length in shape)
    row_keys = mix_bits(xp, row_indices ^ key)
    counters = row_keys[:, None] + column_indices * xp.asarray(0x9E3779B9, dtype=xp.uint32)
    return mix_bits(xp, counters)
