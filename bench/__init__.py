"""Benchmarks, built on pytest-benchmark. docs/speed.md has the method and the commands.

A benchmark compares two cases. Each runs in a separate process, and their rounds are interleaved:

    def test_predict(compare):
        case = create_hadamard_case("prepare_predict", workload, "numpy")
        baseline = create_baseline_case("jax", "prepare_predict", workload, "numpy")
        compare(case, baseline, row_count=workload.row_count)

A case names a function that does the setup and compilation, and returns the call to time. That call
must synchronize with its device. Keyword arguments of `compare` are saved with the result. The
options `--jobs`, `--peers` and `--on` select tests by their parameters `workload`, `baseline` and
`backend`. If the `quick` fixture is true, a benchmark runs as a smoke test on a reduced workload.
No benchmark asserts on speed.
"""
