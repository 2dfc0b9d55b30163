"""Prints, as JSON, the peak resident memory that calls add to a fresh process. Linux only."""

import ctypes
import gc
import json
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np

import hadamard as hd
from hadamard_numpy import jit

INPUT_COUNT, CLASS_COUNT = 24, 3


def read_status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure_resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would hide new use
    return read_status_bytes("VmRSS")


def measure_added_peak(call):
    before = measure_resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    result = call()
    return read_status_bytes("VmHWM") - before - getattr(result, "nbytes", 0)


def convert_to_format(x, data_format, directory):
    if data_format == "memory map":
        np.save(directory / "x.npy", x.astype(">f4"))
        x = np.load(directory / "x.npy", mmap_mode="r")
        (directory / "x.npy").unlink()
        x.max()  # its pages are data, and must be counted before the call
        return x
    return np.asfortranarray(x) if data_format == "fortran" else x.astype(data_format)


def measure_row_peaks(row_count, data_format, directory):
    row_count, rng = int(row_count), np.random.default_rng(0)
    x = convert_to_format(
        rng.integers(0, 256, (row_count, INPUT_COUNT), np.uint8), data_format, Path(directory)
    )
    y, weights = rng.integers(0, CLASS_COUNT, row_count), rng.uniform(1, 2, row_count)
    if data_format == "fortran":
        y = np.asfortranarray(np.eye(CLASS_COUNT)[y])

    def measure_peaks(x, y, weights):
        weight_options = {"sample_weight": weights, "class_weight": "balanced"}
        peaks = {}
        for name, options in {
            "plain": {},
            "validation": {"validation": 0.2, "patience": 2},
            "weights": weight_options,
            # A smaller validation set means more training row indices.
            "both": {"validation": 0.01, **weight_options},
        }.items():
            dtype = "float64" if name == "both" else "float32"  # for 8-byte row weights
            net = hd.Network(
                [INPUT_COUNT, 16, CLASS_COUNT], loss="cross_entropy", standardize=True, dtype=dtype
            )
            peaks[name] = measure_added_peak(partial(net.fit, x, y, epochs=2, **options))
        return peaks | {"predict": measure_added_peak(lambda: net.predict(x))}

    measure_peaks(x[:500], y[:500], weights[:500])  # loads the compiler
    return measure_peaks(x, y, weights)


def measure_network_growth(network_count):
    # At its default size the cache grows until near the end, which would mask a leak.
    jit._KERNEL_CACHE_SIZE //= 8
    x, sizes = np.ones((8, 3), np.float32), []
    for index in range(int(network_count)):
        hd.Network([3, 1 + index % 40, 1 + index // 40, 1], threads=1).step(x, x[:, 0])
        if index % 100 == 99:
            sizes.append(measure_resident_bytes())
    return sizes


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    measure = {"rows": measure_row_peaks, "networks": measure_network_growth}[command]
    print(json.dumps(measure(*arguments)))
