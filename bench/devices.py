"""Estimates the break-even batch size for a second device: python -m bench.devices

Compute time is measured on JAX's default device. Gradient sizes are exact. The latency and
bandwidth of the links are assumed.
"""

from bench.implementations import with_hadamard
from bench.results import format_duration
from bench.timing import time_call
from bench.workloads import CORE_WORKLOADS, Workload, generate_parameters

WORKLOAD_NAMES = ("small", "default", "tabular", "wide")
# The latency of one all-reduce in seconds, and the bandwidth in bytes per second and direction.
LINKS = {"10 Gb/s, 100 µs": (100e-6, 1.25e9), "100 Gb/s, 20 µs": (20e-6, 12.5e9)}
_BATCH_SIZES = (512, 2048)


def measure_seconds_per_row(workload: Workload) -> float:
    """Return the marginal time of a row. Only this part of a step is divided among devices."""
    seconds = []
    for batch_size in _BATCH_SIZES:
        step_count = max(
            4, min(200, int(2e10 // workload._replace(batch_size=batch_size).flops_per_step))
        )
        call = with_hadamard.prepare_fit(
            workload._replace(batch_size=batch_size, row_count=batch_size * step_count), "jax", 3
        )
        seconds.append(min(time_call(call) for _ in range(5)) / (3 * step_count))
    return (seconds[1] - seconds[0]) / (_BATCH_SIZES[1] - _BATCH_SIZES[0])


def _round_to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def main() -> None:
    print("| network | time per row | gradient |", " | ".join(LINKS), "|")
    print("| --- " * (3 + len(LINKS)) + "|")
    for workload in (CORE_WORKLOADS[name] for name in WORKLOAD_NAMES):
        seconds_per_row = measure_seconds_per_row(workload)
        # In a ring all-reduce on two devices, each sends one gradient's worth of bytes.
        gradient_bytes = sum(value.nbytes for value in generate_parameters(workload).values())
        break_even_sizes = [
            2 * (latency + gradient_bytes / bandwidth) / seconds_per_row
            for latency, bandwidth in LINKS.values()
        ]
        cells = [
            "-".join(map(str, workload.widths)),
            format_duration(seconds_per_row),
            f"{gradient_bytes / 1e3:,.0f} kB",
        ]
        cells += [f"{_round_to_two_digits(size):,.0f} rows" for size in break_even_sizes]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
