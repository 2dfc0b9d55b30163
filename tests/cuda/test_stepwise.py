"""The stepwise and persistent schedules: their launches, CUDA graphs and memory safety."""

import numpy as np
import pytest

import hadamard as hd
from hadamard_cupy.stepwise.launcher import GRAPH_STEPS
from tests.cuda.cases import CASES, Case, assert_matches_eager_training
from tests.cuda.emulator import KernelFault
from tests.cuda.programs import generate_examples
from tests.cuda.test_memory_safety import RESIDENT_CASES, inject_fault
from tests.cuda.test_scheduling import compile_training

STEPWISE_CASES = {
    **{name: CASES[name] for name in (*RESIDENT_CASES, "streamed weights", "wide layer")},
    "split sums": Case([3, 5, 2], 1100, 1400, {"dtype": "float64"}),
}
BARRIERS = {
    "panels read": r"__syncthreads\(\);  // the panels have been read",
    "panels written": r"__syncthreads\(\);  // the panels are written",
    "sums written": r"__syncthreads\(\);  // every group's sums are written",
    "lanes written": r"__syncthreads\(\);  // every lane's part is written",
    "between layers": r"(?<=;\n)    __syncthreads\(\);(?=\n    task1)",
}


def get_training_launches(gpu):
    return [(name, grid) for name, grid in gpu.get_events("launch") if name != "shuffle_rows"]


@pytest.mark.parametrize(
    ("widths", "batch_size", "launch_count"),
    [
        ([784, 100, 10], 200, 2),
        ([32, *[64] * 12, 10], 128, 2),
        ([32, 64, 64, 3], 16384, 3),  # the sums over the batch take two
        ([784, 1024, 1024, 10], 512, 5),  # each wide product of rows has its own
    ],
)
def test_launch_count_per_step(widths, batch_size, launch_count):
    module = compile_training(widths, batch_size, loss="cross_entropy").get_stepwise_module()
    assert len(module.step_launches) == launch_count


def test_wide_layer_launches_at_least_128_blocks():
    module = compile_training([784, 1024, 1024, 10], 512).get_stepwise_module()
    assert min(launch.block_count for launch in module.step_launches) >= 128


def test_layers_of_one_shape_share_their_functions():
    shallow, deep = (
        compile_training([8, *[16] * depth, 3], 32).get_stepwise_module().source
        for depth in (3, 60)
    )
    assert deep.count("void task") == shallow.count("void task")


def test_chunk_replays_graphs_and_synchronizes_once(create_gpu):
    gpu = create_gpu()
    net, (x, y) = gpu.create_network([3, 5, 2]), generate_examples(4 * (2 * GRAPH_STEPS + 3), 3, 2)
    net.fit(x, y, epochs=1, batch_size=4)
    gpu.events.clear()
    net.fit(x, y, epochs=1, batch_size=4)
    assert gpu.get_events("replay") == [(2 * GRAPH_STEPS + 1,)] * 2 + [(2 * 3,)]
    assert len(gpu.get_events("download")) == 1
    assert gpu.events[-1][0] == "download"


def test_longer_chunk_does_not_replay_a_stale_graph(create_gpu):
    gpu = create_gpu(checked=True)
    nets = gpu.create_network([3, 5, 2]), hd.Network([3, 5, 2], jit=False, seed=0)
    for row_count in (4, 8, 4 * GRAPH_STEPS, 4):
        for net in nets:
            net.fit(*generate_examples(row_count, 3, 2), epochs=1, batch_size=4)
    x, _ = generate_examples(5, 3, 2)
    np.testing.assert_allclose(nets[0].predict(x), nets[1].predict(x), atol=1e-5)


def test_graph_capture_restores_current_stream(create_gpu):
    gpu = create_gpu()
    stream = gpu.cupy.cuda.Stream(non_blocking=True)
    stream.use()
    gpu.create_network([3, 2]).fit(*generate_examples(8, 3, 2), epochs=1)
    assert gpu.get_events("replay")
    assert gpu.cupy.cuda.get_current_stream() is stream


def test_invalidated_capture_is_replaced_by_direct_launches(create_gpu, monkeypatch):
    gpu = create_gpu()
    launch = gpu.device.launch

    def synchronize_and_launch(*arguments):
        gpu.cupy.cuda.Device(0).synchronize()  # as another thread might
        launch(*arguments)

    monkeypatch.setattr(gpu.device, "launch", synchronize_and_launch)
    assert_matches_eager_training(gpu.create_network, Case([5, 7, 3], 2, 2 * GRAPH_STEPS + 5, {}))
    assert not gpu.get_events("replay")


@pytest.mark.parametrize(
    ("widths", "batch_size", "kernel_names"),
    [
        ([8, 64, 64, 1], 32, {"run_persistent"}),
        ([8, 150, 150, 1], 32, {"copy_state", "step0", "step1"}),  # too large for shared memory
        ([2, 3, 1], 1100, {"copy_state", "step0", "step1", "step2"}),  # too many rows for one block
    ],
)
def test_fit_many_batches_all_networks_in_each_launch(create_gpu, widths, batch_size, kernel_names):
    gpu, (x, y) = create_gpu(), generate_examples(2 * batch_size, widths[0], 1)
    nets = [gpu.create_network(widths, activation="tanh", seed=seed) for seed in range(3)]
    single_nets = [net.to("emulated") for net in nets]
    hd.fit_many(nets, x, y, epochs=1, batch_size=batch_size)
    assert {name for name, _ in get_training_launches(gpu)} == kernel_names
    assert {grid[1] for _, grid in gpu.get_events("launch")} == {3}
    for net, single_net in zip(nets, single_nets, strict=True):
        single_net.fit(x, y, epochs=1, batch_size=batch_size)
        np.testing.assert_allclose(net.predict(x), single_net.predict(x), atol=1e-5)


def test_single_fit_is_stepwise(create_gpu):
    gpu = create_gpu()
    gpu.create_network([3, 5, 2]).fit(*generate_examples(8, 3, 2), epochs=1, batch_size=4)
    assert [name for name, _ in get_training_launches(gpu)] == [
        "copy_state",
        *["step0", "step1"] * 2,
    ]


@pytest.mark.parametrize(
    ("case", "schedule"),
    [
        *((case, "stepwise") for case in STEPWISE_CASES),
        *((case, "persistent") for case in (*RESIDENT_CASES, "split sums")),
    ],
)
def test_no_race_or_invalid_access(create_gpu, case, schedule):
    gpu = create_gpu(checked=True, schedule=schedule)
    assert_matches_eager_training(gpu.create_network, STEPWISE_CASES[case])
    is_persistent = {name == "run_persistent" for name, _ in get_training_launches(gpu)}
    assert is_persistent == {schedule == "persistent"}


@pytest.mark.parametrize("barrier", BARRIERS)
def test_removed_barrier_is_detected(create_gpu, barrier):
    gpu = create_gpu(checked=True)
    inject_fault(gpu, BARRIERS[barrier], "")
    with pytest.raises(KernelFault, match="a race"):
        assert_matches_eager_training(gpu.create_network, CASES["direct products"])
