"""Memory overhead on the NumPy backend. Run with -s to print the measurements."""

import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import hadamard as hd

MB = 1e6
WORKING_SET = 48 * MB


def run_probe(*arguments):
    command = [sys.executable, Path(__file__).with_name("memory_probe.py"), *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("order", ["C", "F"])
def test_uint8_data_is_converted_in_blocks(order):
    x, y = np.ones((40_000, 500), np.uint8, order), np.zeros(40_000)  # 80 MB as float32
    net = hd.Network([500, 1], standardize=True)
    net.fit(x[:200], y[:200], epochs=1)
    net.predict(x[:1])
    tracemalloc.start()
    try:
        net.fit(x, y, epochs=1)
        net.predict(x)
        assert tracemalloc.get_traced_memory()[1] < 15 * MB
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("data_format", ["uint8", "memory map", "fortran"])
def test_peak_memory_per_row_is_bounded(data_format, tmp_path):
    small, large = (
        run_probe("rows", row_count, data_format, tmp_path) for row_count in (10**6, 10**7)
    )
    for call in small:
        bytes_per_row = (large[call] - small[call]) / 9e6
        peaks = f"{small[call] / MB:.0f}, {large[call] / MB:.0f} MB"
        print(f"{data_format}, {call}: {peaks}, {bytes_per_row:.1f} B/row")
    for call in small:
        max_bytes_per_row = 0 if call == "predict" else 32
        assert small[call] <= WORKING_SET + max_bytes_per_row * 10**6
        assert large[call] <= WORKING_SET + max_bytes_per_row * 10**7
        tolerance = 0 if max_bytes_per_row else 9 * MB
        assert large[call] - small[call] <= max_bytes_per_row * 9e6 + tolerance


@pytest.mark.slow
def test_memory_is_bounded_over_1000_architectures():
    sizes = run_probe("networks", 1000)
    print("MB after each hundred:", [round(size / MB) for size in sizes])
    assert sizes[-1] - sizes[4] < 10 * MB  # the caches are full before network 500
