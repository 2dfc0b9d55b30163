"""Layer-wise pretraining: each hidden block learns to encode the output of those before it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hadamard.equations.layer import Layer
from hadamard.equations.layer_sequences import infer_widths, iter_layers
from hadamard.equations.layers import Dense, select_dense_layers
from hadamard.equations.model import Model
from hadamard.equations.optimizer import Optimizer
from hadamard.equations.queries import Prediction
from hadamard.errors import DivergenceError
from hadamard.inputs.arrays import get_namespace
from hadamard.inputs.data import center_data, check_dense, validate_inputs
from hadamard.inputs.loader import DataLoader
from hadamard.model.random_streams import StreamKind, create_generator
from hadamard.program import Array, Arrays
from hadamard.results.history import History
from hadamard.runtime.engine import Engine
from hadamard.runtime.executor import compile_query, compute_row_outputs
from hadamard.training import fitting, preparation
from hadamard.training.centering import choose_centering_offsets
from hadamard.training.config import FitConfig
from hadamard.training.scaling import fit_standardization

type Block = Sequence[Layer]


class _DecoderConfig(NamedTuple):
    activation: str
    loss: str


_LINEAR_DECODER = _DecoderConfig("identity", "quadratic")


def pretrain(
    engine: Engine, x: Any, optimizer: Optimizer | None, fit_config: FitConfig
) -> dict[str, History]:
    """Train each hidden block as an autoencoder, and return the histories by layer name.

    The state is committed once, at the end, so an error or an interruption changes nothing.
    """
    train_state = preparation.record_columns(engine.require_state(), x)
    spec, model = train_state.spec, train_state.spec.model
    blocks = _split_hidden_blocks(model)
    while blocks and not _is_trainable(blocks[-1], spec.frozen):
        blocks.pop()
    if not blocks:
        raise ValueError(
            "There is nothing to pretrain: the network has no trainable hidden layer. "
            "Add a hidden layer, or unfreeze one."
        )
    if getattr(optimizer, "maximize", False):
        raise ValueError(
            "pretrain minimizes a reconstruction loss, but the optimizer has maximize=True. "
            "Pass an optimizer with maximize=False."
        )
    check_dense(x, "pretrain")
    data = {"x": validate_inputs(engine.backend, spec, x)}
    train_state = choose_centering_offsets(engine, train_state, data)
    spec = train_state.spec
    data = center_data(engine.backend, spec, data)
    inputs = data["x"]
    # Only the values are kept: `is_scaling_fitted` is unchanged until `fit` receives the targets.
    scaled_state = fit_standardization(engine, train_state, data, range(inputs.shape[0]))
    values = engine.fetch_values(scaled_state, model.shapes)

    histories = {}
    for block_index, block in enumerate(blocks):
        autoencoder = _Autoencoder(
            engine, block, block_index, inputs, values, spec.frozen, optimizer
        )
        if _is_trainable(block, spec.frozen):
            name = select_dense_layers(iter_layers(block))[0].name
            try:
                histories[name] = autoencoder.fit(optimizer, fit_config)
            except DivergenceError as error:
                raise DivergenceError(
                    f"Pretraining diverged at {name}, and the network is unchanged. "
                    "Try a lower learning rate, or standardize=True if x is not of unit scale."
                ) from error
            values |= autoencoder.fetch_encoder_values()
        if block is not blocks[-1]:
            inputs = autoencoder.encode_inputs()
    engine.commit(
        engine.update_state(train_state, replace(spec, has_initial_weights=False), values)
    )
    return histories


class _Autoencoder:
    """A copy of one block as the encoder, followed by a dense decoder."""

    def __init__(
        self,
        engine: Engine,
        block: Block,
        block_index: int,
        inputs: Array,
        values: Arrays,
        frozen: frozenset[str],
        optimizer: Optimizer | None,
    ) -> None:
        self.inputs = inputs
        has_input_scaling = engine.require_state().spec.model.input_scaling is not None
        is_standardized = has_input_scaling and block_index == 0
        is_full_batch = getattr(optimizer, "is_full_batch", False)  # it may need a quadratic loss
        decoder = _LINEAR_DECODER if is_standardized or is_full_batch else _choose_decoder(inputs)
        widths = infer_widths(block)
        assert widths
        seed = int(
            create_generator(engine.seed, StreamKind.PRETRAINING, block_index).integers(2**63)
        )
        model_config = replace(
            engine.model_config,
            layers=(*block, Dense(widths.outputs, inputs.shape[1])),
            output=decoder.activation,
            loss=decoder.loss,
            init="auto",
            batch_norm=False,
            layer_norm=False,
            residual=False,
            dropout=0.0,
            standardize=is_standardized,
        )
        self.engine = engine.derive_subnetwork(model_config, seed)
        model = model_config.build_model()
        # The layers are renumbered, so that blocks of the same shape share a compiled program.
        encoder_layers = model.layers[1:-1] if is_standardized else model.layers[:-1]
        self.original_keys: dict[str, str] = {}  # from the autoencoder's keys to the network's
        frozen_names = set()
        for layer, original in zip(iter_layers(encoder_layers), iter_layers(block), strict=True):
            for key in layer.parameter_shapes() | layer.statistic_shapes():
                self.original_keys[key] = original.key(key.partition(".")[2])
            if original.name in frozen:
                frozen_names.add(layer.name)
        self.code_layer_name = list(iter_layers(encoder_layers))[-1].name

        initial_values = {key: values[original] for key, original in self.original_keys.items()}
        if is_standardized:
            for statistic in ("mean", "deviation"):
                value = values[f"input_scaling.{statistic}"]
                initial_values[f"input_scaling.{statistic}"] = value
                initial_values[f"target_scaling.{statistic}"] = value
        train_state = self.engine.create_initial_state(model)
        spec = replace(
            train_state.spec, frozen=frozenset(frozen_names), is_scaling_fitted=is_standardized
        )
        self.engine.commit(self.engine.update_state(train_state, spec, initial_values))

    def fit(self, optimizer: Optimizer | None, fit_config: FitConfig) -> History:
        return fitting.fit(self.engine, None, self.inputs, self.inputs, optimizer, fit_config)

    def fetch_encoder_values(self) -> dict[str, Array]:
        """Return the block's arrays, under their keys in the original network."""
        values = self.engine.fetch_values(self.engine.require_state(), self.original_keys)
        return {self.original_keys[name]: array for name, array in values.items()}

    def encode_inputs(self) -> Array:
        """Return the block's output for each row of the inputs."""
        engine, train_state = self.engine, self.engine.require_state()
        loader = DataLoader(engine.backend, {"x": self.inputs}, engine.dtype)
        query = compile_query(engine, train_state.spec, loader, Prediction, self.code_layer_name)
        codes = compute_row_outputs(query, train_state, loader)["a"]
        return codes if engine.backend.is_native_array(codes) else engine.backend.to_numpy(codes)


def _split_hidden_blocks(model: Model) -> list[list[Layer]]:
    """Split the layers before each dense or residual layer, and drop the output block."""
    blocks: list[list[Layer]] = [[]]
    for layer in model.configured_layers:
        if _has_dense_layer([layer]) and _has_dense_layer(blocks[-1]):
            blocks.append([])
        blocks[-1].append(layer)
    return blocks[:-1]


def _has_dense_layer(block: Block) -> bool:
    return bool(select_dense_layers(iter_layers(block)))


def _is_trainable(block: Block, frozen: frozenset[str]) -> bool:
    return any(
        layer.parameter_shapes() and layer.name not in frozen for layer in iter_layers(block)
    )


def _choose_decoder(targets: Array) -> _DecoderConfig:
    """Return an output activation whose range contains `targets`, and a matching loss."""
    xp = get_namespace(targets)
    minimum, maximum = float(xp.min(targets)), float(xp.max(targets))
    if minimum >= 0 and maximum <= 1:
        return _DecoderConfig("sigmoid", "binary_cross_entropy")
    if minimum >= -1 and maximum <= 1:
        return _DecoderConfig("tanh", "quadratic")
    return _LINEAR_DECODER
