"""The choice of the default schedule, and the decisions of the grid schedule's cost model."""

import pytest

import hadamard as hd
from hadamard_cupy.compilation import CompiledProgram
from hadamard_cupy.target import Target
from hadamard_cupy.tiles import StagedTile, UnstagedMatmulTile
from tests.cuda.cases import CASES
from tests.cuda.programs import capture_training_program

H100 = Target(90, 132, 227 << 10)


def compile_training(*arguments, target=H100, precision="full", **options):
    return CompiledProgram(capture_training_program(*arguments, **options), target, precision)


def list_features(schedule):
    features = set()
    for sequence in schedule.sequences:
        for task in sequence.tasks:
            is_on_rows = task.work.kernel.kind == "rows"
            if isinstance(task.tile, UnstagedMatmulTile | StagedTile) and is_on_rows:
                kind = "direct" if isinstance(task.tile, UnstagedMatmulTile) else "staged"
                features.add("wide layer" if sequence.block_per_tile else f"{kind} products")
            if task.work.partial_output:
                is_in_chain = sequence.is_fused_rowwise
                features.add("partial sums in a row chain" if is_in_chain else "split sums")
    return features


@pytest.mark.parametrize(
    ("case", "multiprocessor_counts"),
    [
        ("direct products", [3, 12, 132]),
        ("staged products", [3, 12]),
        ("partial sums in a row chain", [3, 12, 132]),
        ("split sums", [132]),
        ("wide layer", [12, 132]),
    ],
)
def test_case_exercises_its_named_feature(case, multiprocessor_counts):
    widths, batch_size, _, options, _ = CASES[case]
    for count in multiprocessor_counts:
        target = H100._replace(multiprocessor_count=count)
        module = compile_training(widths, batch_size, target=target, **options).get_grid_module(1)
        assert case in list_features(module.schedule)


@pytest.mark.parametrize(
    ("widths", "batch_size", "phase_count"),
    [
        ([784, 100, 10], 200, 2),
        ([32, *[64] * 12, 10], 128, 2),
        ([32, 64, 64, 3], 16384, 2),
        ([784, 1024, 1024, 10], 512, 5),  # each wide product of rows has its own
    ],
)
def test_grid_phase_count_per_step(widths, batch_size, phase_count):
    module = compile_training(widths, batch_size, loss="cross_entropy").get_grid_module(1)
    assert len(module.schedule.phases) == phase_count


def test_wide_layers_occupy_most_multiprocessors():
    phases = compile_training([784, 1024, 1024, 10], 512).get_grid_module(1).schedule.phases
    assert min(sum(sequence.work_item_count for sequence in phase) for phase in phases) >= 120


def test_narrow_layers_of_a_large_batch_stay_in_shared_memory():
    module = compile_training([32, 64, 64, 64, 64, 3], 16384).get_grid_module(1)
    assert "SharedOperand<" in module.kernel.code
    assert module.memory.workspace.size < 2 * 16384 * 64 * 4  # only the partial sums


@pytest.mark.parametrize(("network_count", "block_count"), [(2, 64), (10, 8), (256, 1)])
def test_multiprocessors_are_partitioned_among_networks(network_count, block_count):
    module = compile_training([8, 64, 64, 1], 512).get_grid_module(network_count)
    assert module.kernel.block_count == block_count


@pytest.mark.parametrize(
    ("widths", "precision", "compute_capability", "network_count", "expected"),
    [
        ([784, 1024, 10], "full", 90, 1, "stepwise"),
        ([784, 1024, 10], "fast", 90, 1, "grid"),
        ([784, 1024, 10], "fast", 75, 1, "stepwise"),  # it has no TF32
        ([8, 64, 1], "fast", 90, 1, "stepwise"),  # no product is large
        ([8, 64, 1], "full", 90, 256, "persistent"),
    ],
)
def test_default_schedule_selection(widths, precision, compute_capability, network_count, expected):
    target = H100._replace(compute_capability=compute_capability)
    compiled = compile_training(widths, 128, target=target, precision=precision)
    assert compiled.choose_default_schedule(network_count) == expected


def test_layers_of_one_shape_share_their_functions():
    shallow, deep = (
        compile_training([8, *[16] * depth, 3], 32).get_grid_module(1).kernel.code
        for depth in (4, 40)
    )
    assert deep.count("void task") == shallow.count("void task")


@pytest.mark.parametrize("schedule", ["stepwise", "grid"])
def test_user_defined_names_are_absent_from_source(schedule):
    custom_activation = hd.Activation(
        '*/ "my name', lambda xp, z: xp.tanh(z), lambda xp, z, a: 1 - a * a
    )
    module = compile_training([3, 4, 2], 8, activation=custom_activation).get_module(schedule, 1)
    code = module.source if schedule == "stepwise" else module.kernel.code
    assert "tanhf(" in code
    assert "my name" not in code and "dense1" not in code
