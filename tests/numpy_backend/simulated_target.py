"""Runs the tiling of any instruction set on the host CPU."""

from dataclasses import replace

from hadamard_numpy import jit
from hadamard_numpy.target import BFLOAT16_TARGETS, TARGETS, detect_supported_targets
from tests.numpy_backend.bfloat16_emulation import emulate_bfloat16

ORIGINAL_COMPILE = jit.compile_to_object


def get_native_or_simulated_target(name):
    """A simulated target has the vector width and tiles of `name`, but the host's instructions."""
    supported_targets = detect_supported_targets()
    if name in supported_targets.keys() & TARGETS:
        return supported_targets[name]
    host_target = next(target for target in supported_targets.values() if target.name in TARGETS)
    target = (TARGETS | BFLOAT16_TARGETS)[name]
    return replace(
        host_target,
        vector_bytes=target.vector_bytes,
        register_count=target.register_count,
        bfloat16_instruction=target.bfloat16_instruction,
    )


def compile_with_emulation(module_text, target):
    """A replacement for `jit.compile_to_object`, which simulated bfloat16 targets need."""
    if target.bfloat16_instruction and target.name in TARGETS:
        module_text = emulate_bfloat16(module_text)
    return ORIGINAL_COMPILE(module_text, target)
