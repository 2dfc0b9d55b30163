"""Measures the time to a given accuracy on differential equations and on an image.

    python -m bench.fields [burgers] [poisson] [siren] [hash_grid]

It prints Markdown for docs/speed.md. Each library runs in its own process.
"""

import argparse
import importlib
import time
from functools import partial

import hadamard as hd
from bench.fields import problems, with_hadamard
from bench.isolation import run_in_process
from bench.timing import time_call

_ADAM_EPOCHS, _ADAM_RATES = 1000, (1e-3, 3e-3, 1e-2)
_TUNING_EPOCHS = 100  # of the runs that choose among `_ADAM_RATES`
_SOAP_EPOCHS, _SOAP = (25, 50, 100, 200), hd.SOAP(hd.Cosine(0.02), betas=(0.99, 0.99))
_SIREN_OPTIONS = {"epochs": 40, "batch_size": 2130, "lr": 1e-3}
_IMAGE_BATCH_SIZES = (2130, 4260, 8520, 17040)  # divisors of the number of pixels
_TARGET_PSNR, _MAX_IMAGE_EPOCHS = 35, 100


def compute_burgers_error(predict) -> float:
    points = problems.create_test_points((-1, 0))
    return problems.compute_relative_error(predict(points), problems.solve_burgers(points))


def run_burgers_in_jax(lr: float) -> tuple[float, float]:
    """Return the seconds and the error of Adam with a cosine schedule."""
    from bench.fields import with_jax

    schedule = with_jax.optax.cosine_decay_schedule(lr, _ADAM_EPOCHS * problems.STEPS_PER_EPOCH)
    trainer = with_jax.create_burgers_trainer(with_jax.choose_burgers_variant(), schedule)
    with_jax.fit_burgers(trainer, 1)
    trainer.reset()
    start = time.perf_counter()
    layers = with_jax.fit_burgers(trainer, _ADAM_EPOCHS)
    seconds = time.perf_counter() - start
    return seconds, compute_burgers_error(partial(with_jax.apply_layers, layers, with_jax.jnp.tanh))


def run_burgers(epochs: int, optimizer: hd.Optimizer) -> tuple[float, float]:
    with_hadamard.fit_burgers(with_hadamard.create_burgers_network(), 1, optimizer)  # compiles it
    net, start = with_hadamard.create_burgers_network(), time.perf_counter()
    with_hadamard.fit_burgers(net, epochs, optimizer)
    return time.perf_counter() - start, compute_burgers_error(net.predict)


def report_burgers() -> None:
    def print_row(name: str, epochs: int, seconds: float, error: float) -> None:
        steps = epochs * problems.STEPS_PER_EPOCH
        print(f"| {name} | {steps:,} | {seconds:.3g} s | {error:.1e} |", flush=True)

    print("| optimizer | steps | time | error |\n| --- | --- | --- | --- |")
    for epochs in _SOAP_EPOCHS:
        print_row("SOAP", epochs, *run_burgers(epochs, _SOAP))
    lr = min(_ADAM_RATES, key=lambda lr: run_burgers(_TUNING_EPOCHS, hd.Adam(hd.Cosine(lr)))[1])
    result = run_in_process(f"{__name__}:run_burgers_in_jax", lr)
    print_row(f"Adam in JAX, rate {lr:g}", _ADAM_EPOCHS, *result)


def report_poisson() -> None:
    points = problems.create_test_points((0, 0))
    with_hadamard.fit_poisson(1)
    print("| iterations | time | error |\n| --- | --- | --- |")
    for epochs in (100, 1000):
        start = time.perf_counter()
        net = with_hadamard.fit_poisson(epochs)
        seconds = time.perf_counter() - start
        error = problems.compute_relative_error(net.predict(points), problems.solve_poisson(points))
        print(f"| {net.steps} | {seconds:.3g} s | {error:.1e} |", flush=True)


def run_siren(library: str) -> tuple[float, float]:
    """Return the seconds, with compilation, and the PSNR."""
    fit_siren = importlib.import_module(f"bench.fields.with_{library}").fit_siren
    _, colors = problems.load_image()
    start = time.perf_counter()
    predicted = fit_siren(**_SIREN_OPTIONS)
    return time.perf_counter() - start, problems.compute_psnr(predicted, colors)


def report_siren() -> None:
    print("| library | time | PSNR |\n| --- | --- | --- |")
    for library in ("hadamard", "torch"):
        seconds, psnr = run_in_process(f"{__name__}:run_siren", library)
        print(f"| {library} | {seconds:.3g} s | {psnr:.1f} dB |", flush=True)


def run_hash_grid(library: str) -> tuple[float, int, int]:
    """Return the training seconds to `_TARGET_PSNR`, the best batch size, and its epoch count."""
    create_trainer = importlib.import_module(f"bench.fields.with_{library}").create_image_trainer
    _, colors = problems.load_image()

    def count_epochs(batch_size: int) -> int:
        trainer = create_trainer(batch_size)
        for epoch_count in range(1, _MAX_IMAGE_EPOCHS + 1):
            trainer.run_epochs(1)
            if problems.compute_psnr(trainer.predict(), colors) >= _TARGET_PSNR:
                return epoch_count
        return 0

    results = []
    for batch_size in _IMAGE_BATCH_SIZES:
        epoch_count = count_epochs(batch_size)
        for _ in range(3 if epoch_count else 0):
            seconds = time_call(partial(create_trainer(batch_size).run_epochs, epoch_count))
            results.append((seconds, batch_size, epoch_count))
    return min(results)


def report_hash_grid() -> None:
    print(
        f"| library | time to {_TARGET_PSNR} dB | batch size | epochs |\n| --- | --- | --- | --- |"
    )
    for library in ("hadamard", "jax", "torch"):
        seconds, batch_size, epoch_count = run_in_process(f"{__name__}:run_hash_grid", library)
        print(f"| {library} | {seconds:.3g} s | {batch_size:,} | {epoch_count} |", flush=True)


def main() -> None:
    reports = {
        "burgers": report_burgers,
        "poisson": report_poisson,
        "siren": report_siren,
        "hash_grid": report_hash_grid,
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("problems", nargs="*", choices=reports, help="by default, all")
    for name in parser.parse_args().problems or reports:
        print(f"\n{name}\n")
        reports[name]()
