"""The examples that need no data directory run and print the expected results."""

import re
import runpy
import sys

import pytest

from tests.docs.pages import ROOT

EXAMPLES_DIRECTORY = ROOT / "examples"
# These have dedicated tests or need a directory argument. `idx` is a module, not a script.
EXCLUDED_EXAMPLES = {
    "actor_critic",
    "burgers",
    "deep_sigmoid",
    "digits",
    "fashion_mnist",
    "idx",
    "image_field",
    "inverse_burgers",
    "out_of_core",
    "stream",
    "surrogate",
    "two_processes",
    "valley",
}
SMOKE_TEST_EXAMPLES = sorted(
    {path.stem for path in EXAMPLES_DIRECTORY.glob("*.py")} - EXCLUDED_EXAMPLES
)


@pytest.fixture
def run_example(monkeypatch, tmp_path, capsys):
    def run_and_capture_stdout(name):
        path = str(EXAMPLES_DIRECTORY / f"{name}.py")
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
        monkeypatch.setenv("HADAMARD_BACKEND", "numpy")
        monkeypatch.setenv("MPLBACKEND", "agg")
        monkeypatch.setattr(sys, "argv", [path])
        runpy.run_path(path, run_name="__main__")
        return capsys.readouterr().out

    return run_and_capture_stdout


def parse_floats(line):
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


def test_surrogate_example_solves_for_target(run_example):
    lines = run_example("surrogate").splitlines()
    (error,), (jacobian_error,), _, simulated_result = map(parse_floats, lines)
    assert error < 0.2
    assert jacobian_error < 5
    assert simulated_result == pytest.approx([45, 12], abs=0.3)


def test_stream_example_recovers_only_with_continued_training(run_example):
    online_loss, snapshot_loss = parse_floats(run_example("stream").splitlines()[-1])
    assert online_loss < 0.005
    assert snapshot_loss > 0.05


@pytest.mark.slow
def test_burgers_example_matches_the_exact_solution(run_example):
    assert parse_floats(run_example("burgers"))[0] < 0.01


@pytest.mark.slow
def test_inverse_example_finds_the_viscosity(run_example):
    estimate, expected = parse_floats(run_example("inverse_burgers"))
    assert estimate == pytest.approx(expected, rel=0.05)


@pytest.mark.slow
def test_image_example_gains_from_each_encoding(run_example):
    plain, *encoded = (parse_floats(line)[0] for line in run_example("image_field").splitlines())
    assert min(encoded) > plain + 2


@pytest.mark.slow
def test_actor_critic_example_raises_the_return(run_example):
    first_return, *_, last_return = parse_floats(run_example("actor_critic"))
    assert abs(last_return) < abs(first_return) / 3


@pytest.mark.slow
def test_out_of_core_example_resumes_after_a_kill(run_example):
    before, after = run_example("out_of_core").split("killed")
    assert "epoch 1:" in before
    assert "epoch 1:" not in after
    assert after.endswith("equal to an uninterrupted run: True\n")


@pytest.mark.parametrize("name", SMOKE_TEST_EXAMPLES)
def test_example_runs(run_example, name):
    assert run_example(name)
