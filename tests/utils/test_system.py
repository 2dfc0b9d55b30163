"""The process's resource limits."""

from threadpoolctl import threadpool_info, threadpool_limits

from hadamard.utils.system import SERIAL_BLAS, count_usable_cores


def list_blas_limits():
    return [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]


def test_serial_blas_nests_and_does_not_limit_the_kernels():
    with threadpool_limits(2, "blas"):
        expected_limits, expected_cores = list_blas_limits(), count_usable_cores()
        with SERIAL_BLAS:
            with SERIAL_BLAS:
                assert count_usable_cores() == expected_cores
            assert 1 in list_blas_limits()
        assert list_blas_limits() == expected_limits
