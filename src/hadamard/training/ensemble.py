"""Implements `fit_many`, which trains an ensemble of networks with one architecture."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any, NamedTuple

from hadamard.backend import Backend, Chunk, Job, Result, run_in_lockstep
from hadamard.equations.optimizer import Optimizer
from hadamard.errors import DivergenceError
from hadamard.inputs.blocks import is_block_source
from hadamard.results.history import History
from hadamard.runtime.engine import Engine, StateSpec
from hadamard.training import ensemble_arguments, preparation
from hadamard.training.config import FitConfig
from hadamard.training.fit_plan import plan_fit
from hadamard.training.hooks import MonitorFactory
from hadamard.training.progress import open_progress_bar
from hadamard.training.resuming import FitCall, FitProgress, defer_signals, resume_fits
from hadamard.training.table_cache import TableCache
from hadamard.training.term_trainer import create_trainer
from hadamard.training.trainer import Trainer


class _StepKey(NamedTuple):
    """Equal for networks of one architecture that can share a compiled step."""

    optimizer_type: type
    hyperparameters: tuple[object, ...]  # all but the learning rate
    frozen: frozenset[str]
    parameter_group_ids: tuple[int, ...]
    state_length: int


def fit_ensemble(
    engines: Sequence[Engine],
    networks: Sequence[object],
    x: Any,
    y: Any,
    optimizers: Iterable[Optimizer | None] | None,
    rows: Iterable[Any] | None,
    optimizer: Optimizer | None,
    options: dict[str, Any],
    create_monitor: MonitorFactory,
) -> list[History]:
    """Implement `hadamard.fit_many`. `networks` own the engines, and are passed to the callback."""
    ensemble_arguments.check_compatibility(engines)
    fit_configs = _create_fit_configs(options, len(engines))
    fit_config = fit_configs[0]
    optimizers = ensemble_arguments.validate_optimizers(len(engines), optimizers, optimizer)
    if y is None and is_block_source(x):
        raise TypeError("fit_many needs x and y as arrays. For blocks, call each network's fit.")
    with ExitStack() as stack:
        # A global lock order prevents deadlock between two calls on the same networks.
        for engine in sorted(engines, key=id):
            stack.enter_context(engine.lock)
        backend = engines[0].backend
        stack.enter_context(backend.activate())
        trainers = _create_trainers(engines, x, y, optimizers, rows, fit_configs, create_monitor)
        total_row_count = sum(trainer.total_row_count or 0 for trainer in trainers)
        progress_bar = stack.enter_context(open_progress_bar(fit_config.progress, total_row_count))
        schedules = [each.checkpoint_schedule for each in trainers if each.checkpoint_schedule]
        stack.enter_context(defer_signals(schedules))
        calls_user_code = any(trainer.calls_user_code for trainer in trainers)
        jobs_by_step = defaultdict(list)
        for trainer, network in zip(trainers, networks, strict=True):
            # Closing an interrupted job restores its network's best epoch, as in `fit`.
            job = stack.enter_context(closing(_create_job(trainer, network, progress_bar)))
            jobs_by_step[_get_step_key(trainer.initial_spec)].append(job)
        for jobs in jobs_by_step.values():
            if calls_user_code:  # it must run on this thread, while no chunk is running
                run_in_lockstep(jobs, partial(_run_chunk_batch, backend))
            else:
                backend.run_job_batch(jobs)
    return [trainer.history for trainer in trainers]


def _create_fit_configs(options: dict[str, Any], network_count: int) -> list[FitConfig]:
    """Return each network's options. They differ only in `checkpoint` and `loss_parameters`."""
    valid_names = [field.name for field in fields(FitConfig)]
    for name in options:
        if name not in valid_names:
            raise TypeError(
                f"fit_many has no argument called {name!r}. It takes optimizers, rows, optimizer, "
                f"{', '.join(valid_names)}."
            )
    fit_configs = [FitConfig(**options)] * network_count
    for name in ("checkpoint", "loss_parameters"):
        if isinstance(options.get(name), list | tuple):
            values = ensemble_arguments.validate_per_network_list(
                name, options[name], network_count
            )
            pairs = zip(fit_configs, values, strict=True)
            fit_configs = [replace(fit_config, **{name: value}) for fit_config, value in pairs]
    return fit_configs


def _create_trainers(
    engines: Sequence[Engine],
    x: Any,
    y: Any,
    optimizers: Sequence[Optimizer | None],
    rows: Iterable[Any] | None,
    fit_configs: Sequence[FitConfig],
    create_monitor: MonitorFactory,
) -> list[Trainer]:
    """Validate the arguments and return a trainer for each engine. Only resuming modifies it."""
    backend, fit_config = engines[0].backend, fit_configs[0]
    if x is None and rows is not None:
        raise ValueError("rows selects rows of x, but x is None.")
    train_states, data, terms = ensemble_arguments.prepare_ensemble_data(engines, x, y, fit_config)
    rows_by_network = ensemble_arguments.validate_row_indices(
        len(engines), rows, data["x"].shape[0], backend
    )
    progresses: list[FitProgress | None] = [None] * len(engines)
    if fit_config.checkpoint:
        calls = list(map(FitCall, engines, optimizers, fit_configs, rows_by_network))
        progresses = resume_fits(calls, train_states, None if x is None else data)
    if any(progresses):
        train_states, data, terms = ensemble_arguments.prepare_ensemble_data(
            engines, x, y, fit_config
        )
    train_states, loader, compute_row_hashes = preparation.prepare_fit(
        engines, train_states, data, rows_by_network
    )
    get_row_hashes = cache(compute_row_hashes)
    trainers: list[Trainer] = []
    for index, engine in enumerate(engines):
        try:
            plan = plan_fit(
                engine,
                train_states[index],
                loader,
                rows_by_network[index],
                optimizers[index],
                fit_configs[index],
                get_row_hashes,
                terms[index],
                shared_validation=trainers[0].validation if trainers else None,
                progress=progresses[index],
            )
            trainers.append(create_trainer(engine, plan, fit_configs[index], create_monitor))
        except (TypeError, ValueError) as error:
            error.add_note(f"Raised for nets[{index}].")
            raise
        del plan  # to release its row indices before the next plan allocates any

    # With one capacity, networks with different row counts share a compiled step.
    capacity = max(trainer.capacity for trainer in trainers)
    sweep_lrs = []
    if backend.count_concurrent_jobs(len(trainers)) > 1:
        sweep_lrs = [optimizer.lr for optimizer in optimizers if optimizer]
    table_cache = TableCache(sweep_lrs)
    for trainer in trainers:
        trainer.join_ensemble(len(trainers), capacity, table_cache)
    return trainers


def _get_step_key(spec: StateSpec) -> _StepKey:
    hyperparameters = [value for name, value in vars(spec.optimizer).items() if name != "lr"]
    layer_names = spec.model.get_trainable_parameters(spec.frozen).values()
    update_offsets = [spec.update_offsets.get(name, 0) for name in layer_names]
    return _StepKey(
        optimizer_type=type(spec.optimizer),
        hyperparameters=tuple(hyperparameters),
        frozen=spec.frozen,
        parameter_group_ids=tuple(map(update_offsets.index, update_offsets)),
        state_length=len(spec.shapes),
    )


def _create_job(trainer: Trainer, network: object, progress_bar: Any) -> Job:
    """Wrap the trainer's job, to detect concurrent changes and to store a divergence error."""
    with closing(trainer.create_job(network, progress_bar)) as job:
        try:
            chunk = next(job)
            while True:
                train_state = trainer.engine.train_state
                result = yield chunk
                if trainer.engine.train_state is not train_state:
                    raise RuntimeError(
                        "callback modified another network during that network's epoch. In "
                        "fit_many it may read any network, but modify only the one passed to it."
                    )
                chunk = job.send(result)
        except StopIteration:
            return
        except DivergenceError as error:
            trainer.record_error(error)


def _run_chunk_batch(backend: Backend, chunks: list[Chunk]) -> list[Result]:
    """Run one chunk of each network as a job batch, and return the results in order."""
    results: dict[int, Result] = {}

    def create_chunk_job(index: int) -> Job:
        results[index] = yield chunks[index]

    backend.run_job_batch([create_chunk_job(index) for index in range(len(chunks))])
    return [results[index] for index in range(len(chunks))]
