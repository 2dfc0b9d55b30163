"""`Network`, the public facade of an `Engine`."""

from __future__ import annotations

__lazy_modules__ = ["hadamard.training.pretraining"]

import os
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hadamard import diagnosis, storage
from hadamard.conversion import NetworkDescription, PureFunction, describe_slice
from hadamard.diagnosis.monitor import Monitor
from hadamard.equations.activations import AnyActivation
from hadamard.equations.initializers import Initializer
from hadamard.equations.layer import Backward
from hadamard.equations.layers import Sine
from hadamard.equations.losses import Loss
from hadamard.equations.metrics import Metric
from hadamard.equations.optimizer import Optimizer, Rate
from hadamard.equations.optimizers import Adam
from hadamard.inputs.options import validate_backend_options
from hadamard.inputs.weights import ClassWeight
from hadamard.model.config import ModelConfig
from hadamard.model.constraints import Constraint
from hadamard.program import Array, Namespace
from hadamard.results.history import History
from hadamard.results.trials import LearningRateSweep
from hadamard.runtime import evaluation, inference, prediction, updates
from hadamard.runtime.blending import blend_networks
from hadamard.runtime.engine import Engine
from hadamard.runtime.formatting import format_network
from hadamard.training import fitting, pretraining, single_step
from hadamard.training.config import BatchSize, FitConfig, GradientConfig
from hadamard.training.external_gradients import apply_gradients
from hadamard.utils.validation import validate_bool, validate_float, validate_integer

_DEFAULT_GRADIENT_CONFIG = GradientConfig()


class Network:
    """A dense neural network (multilayer perceptron), trained by backpropagation.

    Invalid input raises `ValueError` or `TypeError` before anything changes. A network names its
    layers by kind and order: `dense1`, `batch_norm1`, `activation1`, `dropout1`, `residual1`.
    `print(net)` lists them. A layer object that is listed twice has separate parameters each time.

    Parameters
    ----------
    layers : list, optional
        The layer widths, input first. Or layer objects and activations, where a trailing
        activation is the `output`. `None` gives two hidden layers of 128, with the input and
        output widths inferred from the first training data.
    activation : str or Activation, default="relu"
        The activation after each hidden layer of a list of widths: `"relu"`, `"leaky_relu"`,
        `"elu"`, `"gelu"`, `"gelu_exact"`, `"silu"`, `"softplus"`, `"sigmoid"`, `"softmax"`,
        `"tanh"`, `"sine"`, `"exp"`, `"identity"`, an `hd.LeakyReLU`, an `hd.Sine` or an
        `hd.Activation`.
    loss : str or Loss, optional
        `"quadratic"` (half the squared error, and the default), `"absolute"`, `"huber"`,
        `"cross_entropy"`, `"binary_cross_entropy"`, `"poisson"`, `"gaussian"` (whose outputs are
        the means and then the standard deviations), an `hd.Quantile` or an `hd.Loss`.
    output : str or Activation, optional
        The output activation. It is softmax, sigmoid and exp for the two cross-entropies and
        `"poisson"`. Those and `"gaussian"` accept no other. Otherwise the default is identity.
    init : str or callable, default="auto"
        The weight initializer: `"xavier"`, `"he"`, `"lecun"`, `"standard_normal"`, or a function
        `(rng, shape)` that returns weights. `"auto"` chooses by each layer's activation.
    batch_norm : bool, default=False
        With widths only. Adds batch normalization between each hidden dense layer, which then has
        no bias, and its activation.
    layer_norm : bool, default=False
        With widths only. Adds layer normalization between each hidden dense layer and its
        activation.
    residual : bool, default=False
        With widths only. Adds a skip connection around each hidden block whose input and output
        widths are equal.
    dropout : float, default=0
        With widths only. The dropout rate after each hidden activation.
    standardize : bool, optional
        Scales the inputs, and regression targets under an identity output, by the mean and
        standard deviation of the first training rows. This adds the layers `input_scaling` and
        `target_scaling`, each with a `.mean` and a `.deviation`, which are saved and exported.
        `predict` and `jacobian` use the data's units, and losses are in scaled units. `None`
        decides from the data; see docs/data.md.
    l1, l2 : float, default=0
        L1 and L2 regularization of the dense weights. The penalties are part of the loss.
    backend : str or module, default="numpy"
        `"numpy"`, `"cupy"`, `"jax"`, `"auto"` (CuPy where a GPU works, else NumPy), the name of
        an installed backend, or any Array API namespace, which runs unfused. The environment
        variable `HADAMARD_BACKEND` overrides any name.
    dtype : str, default="float32"
        `"float32"` or `"float64"`.
    precision : str, default="full"
        `"fast"` lets large float32 matrix products round their operands: to TF32 on a GPU, and to
        bfloat16 on a CPU that has such instructions.
    threads : int, optional
        The thread count of the NumPy backend. `None` follows BLAS's limit, the CPU affinity and
        the container's quota, and uses fewer for small workloads. It never changes a result.
    devices : list or "all", optional
        The devices among which the JAX backend shards each batch.
    jit : bool, default=True
        `False` calls the equations directly, as a reference and for debugging.
    seed : int, optional
        Determines the initial weights, shuffles, dropout masks and validation split.

    Examples
    --------
    >>> import hadamard as hd
    >>> net = hd.Network([2, 16, 2], activation="tanh", loss="cross_entropy", seed=0)
    >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    >>> history = net.fit(x, y, epochs=1000, progress=False)
    >>> net.classify(x).tolist()
    [0, 1, 1, 0]
    """

    def __init__(
        self,
        layers: Iterable[Any] | None = None,
        *,
        activation: str | AnyActivation | Sine = "relu",
        loss: str | Loss | None = None,
        output: str | AnyActivation | None = None,
        init: str | Initializer = "auto",
        batch_norm: bool = False,
        layer_norm: bool = False,
        residual: bool = False,
        dropout: float = 0.0,
        standardize: bool | None = None,
        l1: float = 0.0,
        l2: float = 0.0,
        backend: str | Namespace = "numpy",
        dtype: Any = "float32",
        precision: str = "full",
        threads: int | None = None,
        devices: Any = None,
        jit: bool = True,
        seed: int | None = None,
    ) -> None:
        if hasattr(layers, "state_dict"):
            raise TypeError("layers is a PyTorch module. Call hd.from_torch(module, loss=...).")
        if isinstance(layers, str) or not isinstance(layers, Iterable | None):
            raise TypeError(f"layers must be a list such as [784, 100, 10], not {layers!r}.")
        model_config = ModelConfig(
            layers=None if layers is None else tuple(layers),
            activation=activation,
            loss=loss,
            output=output,
            init=init,
            batch_norm=batch_norm,
            layer_norm=layer_norm,
            residual=residual,
            dropout=dropout,
            standardize=standardize,
            l1=l1,
            l2=l2,
        )
        model_config.check_unused_arguments()
        model = model_config.build_model()  # also validates the arguments if `layers` is None
        options = validate_backend_options(dtype, precision, jit, threads, devices)
        has_random_seed = seed is None
        seed = secrets.randbits(63) if seed is None else validate_integer("seed", seed, minimum=0)
        self._engine = Engine(model_config, backend, options, seed)
        self._engine.has_random_seed = has_random_seed
        if layers is not None:
            self._engine.commit(self._engine.create_initial_state(model))

    @property
    def backend(self) -> str:
        """The name of the backend in use."""
        return self._engine.backend.name

    @property
    def dtype(self) -> str:
        """The name of the floating-point type."""
        return self._engine.dtype

    @property
    def seed(self) -> int:
        """The `seed` argument, or the random seed that was drawn without one."""
        return self._engine.seed

    @property
    def steps(self) -> int:
        """The number of optimizer updates so far, excluding pretraining."""
        train_state = self._engine.train_state
        return train_state.steps if train_state else 0

    @property
    def parameters(self) -> dict[str, Array]:
        """Read-only NumPy copies of every array that prediction uses, by key, in layer order."""
        with self._engine.activate():
            values = updates.get_parameters(self._engine, self._engine.require_state())
        for array in values.values():
            array.flags.writeable = False
        return values

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        """Replace some or all of `parameters`. The optimizer's state is kept.

        Parameters
        ----------
        values : mapping of str to array-like
            New values, with the keys and shapes of `parameters`.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 1], seed=0)
        >>> net.set_parameters({"dense1.weight": [[2.0]], "dense1.bias": [1.0]})
        >>> net.predict([3.0]).tolist()
        [[7.0]]
        """
        with self._engine.activate():
            updates.set_parameters(self._engine, values)

    def freeze(self, *names: str) -> None:
        """Stop updating the parameters and running statistics of some layers.

        Parameters
        ----------
        *names : str
            Layer names, such as `"dense1"`. Without any, all layers.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 4, 1], seed=0)
        >>> net.freeze("dense1")
        >>> list(net.gradients([1.0], [0.0]))
        ['dense2.weight', 'dense2.bias']
        """
        with self._engine.activate():
            updates.set_frozen(self._engine, names, frozen=True)

    def unfreeze(self, *names: str) -> None:
        """Resume the training of frozen layers.

        Parameters
        ----------
        *names : str
            Layer names, such as `"dense1"`. Without any, all layers.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 4, 1], seed=0)
        >>> net.freeze()
        >>> net.unfreeze("dense1")
        >>> list(net.gradients([1.0], [0.0]))
        ['dense1.weight', 'dense1.bias']
        """
        with self._engine.activate():
            updates.set_frozen(self._engine, names, frozen=False)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        *,
        epochs: int | None = None,
        batch_size: BatchSize = "auto",
        optimizer: Optimizer | None = None,
        shuffle: bool = True,
        reduction: str = "mean",
        clip_norm: float | None = None,
        clip_value: float | None = None,
        sample_weight: Any = None,
        class_weight: ClassWeight = None,
        constraints: Sequence[Constraint] | None = None,
        jacobian: Any = None,
        validation: Any = None,
        patience: int | None = None,
        metrics: Sequence[str | Metric] | None = None,
        stop_on: str | None = None,
        ema: float | None = None,
        loss_parameters: Mapping[str, Rate] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        monitor: bool = False,
        callback: Callable[[Network, History], object] | None = None,
        progress: bool | None = None,
    ) -> History:
        """Train for some epochs, continuing from any earlier training.

        Parameters
        ----------
        x : array-like of shape (rows, inputs)
            The input rows: an array of any library, a list or a data frame. See docs/data.md.
            Without `y`, it may be an iterable of `(x, y)` or `(x, y, sample_weight)` blocks, or a
            function that returns one for each epoch.
        y : array-like of shape (rows, outputs) or (rows,)
            The targets. For several outputs, one column holds class indices.
        epochs : int, optional
            The number of passes over the rows. The default is 10, or enough for about 2,000 updates
            in an untrained network's first `fit` on small data. `LBFGS` and `LevenbergMarquardt`
            have their own defaults, and stop earlier if they converge.
        batch_size : int, None or "auto", default="auto"
            The rows in each update. `"auto"` is 128, or all rows for `LBFGS` and
            `LevenbergMarquardt`. `None` is full-batch descent. A short last batch is used too.
        optimizer : Optimizer, optional
            The default is the last one used, and at first `hd.Adam(1e-3)`. The optimizer's state is
            kept while its class stays the same.
        shuffle : bool, default=True
            Whether to reorder the rows at each epoch.
        reduction : str, default="mean"
            `"mean"` or `"sum"`, of the loss over a batch's rows.
        clip_norm : float, optional
            Gradient clipping by the global norm. It is applied after `clip_value`.
        clip_value : float, optional
            Gradient clipping of each component to this magnitude.
        sample_weight : array-like of shape (rows,), optional
            A weight for each row. Its product with `class_weight` is scaled to a mean of 1.
        class_weight : dict or "balanced", optional
            A weight for each class index. `"balanced"` is inversely proportional to class
            frequency.
        constraints : list of Constraint, optional
            Terms of the loss on the network's derivatives, each with its own points. `x` and `y`
            may then be `None`. An epoch is one pass over the term with the most batches.
        jacobian : array-like of shape (rows, outputs, inputs), optional
            Targets for ∂output/∂input at the rows of `x`. It adds the mean of half their squared
            error to the loss, in scaled units under `standardize`.
        validation : float or tuple, optional
            `(x, y)`, `(x, y, sample_weight)`, or a fraction of the rows. A fraction is random and
            stratified by class, and a row stays in its partition in later calls.
        patience : int, optional
            Early stopping: the number of epochs without a lower validation loss after which
            training stops. However training ends, the network returns to its best epoch.
        metrics : list of str or Metric, optional
            Recorded after each epoch, as in `evaluate`, on the training and the validation rows.
        stop_on : str, optional
            The name of the validation metric that `patience` follows instead of the loss.
        ema : float, optional
            The decay of a moving average of the parameters, such as 0.999. Every other method then
            uses the average, and training continues from the raw values. The default keeps the
            last setting, and 0 returns to the raw values.
        loss_parameters : dict, optional
            A number, a schedule or a function of `steps` for parameters of an `hd.Loss`. The
            network keeps the last values.
        checkpoint : str or path-like, optional
            A file that is saved at intervals, at the end, and on SIGTERM or Ctrl-C. If it exists,
            the call resumes from it. See docs/workflows.md.
        monitor : bool, default=False
            Whether to record each layer's gradient statistics and findings in the history.
        callback : callable, optional
            `callback(net, history)` runs after each epoch. Returning `True` stops training.
        progress : bool, optional
            Whether to show a progress bar. The default shows one in a terminal or a notebook.

        Returns
        -------
        History
            The losses of this call, by epoch.

        Raises
        ------
        DivergenceError
            If the loss or a parameter stops being finite. The last finite state is restored.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 1], seed=0)
        >>> history = net.fit([0, 1], [1, 3], epochs=200, optimizer=hd.SGD(0.5), progress=False)
        >>> round(net.predict([2]).item(), 3)
        5.0
        """
        fit_config = FitConfig(
            epochs=epochs,
            batch_size=batch_size,
            shuffle=shuffle,
            reduction=reduction,
            clip_norm=clip_norm,
            clip_value=clip_value,
            sample_weight=sample_weight,
            class_weight=class_weight,
            constraints=constraints,
            jacobian=jacobian,
            validation=validation,
            patience=patience,
            metrics=metrics,
            stop_on=stop_on,
            ema=ema,
            loss_parameters=loss_parameters,
            checkpoint=storage.open_checkpoint(checkpoint),
            monitor=monitor,
            callback=callback,
            progress=progress,
        )
        with self._engine.activate():
            return fitting.fit(self._engine, self, x, y, optimizer, fit_config, Monitor)

    def step(
        self,
        x: Any,
        y: Any,
        *,
        optimizer: Optimizer | None = None,
        reduction: str = "mean",
        clip_norm: float | None = None,
        clip_value: float | None = None,
        sample_weight: Any = None,
        class_weight: ClassWeight = None,
        loss_parameters: Mapping[str, Rate] | None = None,
    ) -> float:
        """Make one optimizer update on exactly these rows.

        Parameters
        ----------
        x : array-like of shape (rows, inputs)
            The input rows.
        y : array-like
            The targets, as in `fit`.
        optimizer, reduction, clip_norm, clip_value, loss_parameters
            As in `fit`.
        sample_weight, class_weight
            As in `fit`, but not rescaled.

        Returns
        -------
        float
            The rows' loss before the update.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 1], seed=0)
        >>> net.set_parameters({"dense1.weight": [[2.0]], "dense1.bias": [1.0]})
        >>> net.step([1.0], [0.0], optimizer=hd.SGD(0.25))
        4.5
        >>> net.cost([1.0], [0.0])
        1.125
        """
        gradient_config = _DEFAULT_GRADIENT_CONFIG  # a new one adds 2% to a small step
        if reduction != "mean" or clip_norm is not None or clip_value is not None:
            gradient_config = GradientConfig(reduction, clip_norm, clip_value)
        with self._engine.activate():
            return single_step.step(
                self._engine,
                x,
                y,
                optimizer,
                gradient_config,
                sample_weight,
                class_weight,
                loss_parameters,
            )

    def apply_gradients(
        self,
        gradients: Mapping[str, Any],
        *,
        optimizer: Optimizer | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        """Make one optimizer update with gradients that you computed.

        Parameters
        ----------
        gradients : dict of str to array
            One for each trainable parameter, as from `vjp` or `gradients`. The `l1` and `l2`
            penalties are not added. Those of frozen layers and of statistics are ignored.
        optimizer, clip_norm, clip_value
            As in `fit`.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 1], seed=0)
        >>> net.apply_gradients(net.vjp([0.0], [1.0]).gradients, optimizer=hd.SGD(0.5))
        >>> net.predict([0.0]).tolist()
        [[-0.5]]
        """
        gradient_config = _DEFAULT_GRADIENT_CONFIG
        if clip_norm is not None or clip_value is not None:
            gradient_config = GradientConfig("mean", clip_norm, clip_value)
        with self._engine.activate():
            apply_gradients(self._engine, gradients, optimizer, gradient_config)

    def update_from(self, source: Network, fraction: float) -> None:
        """Move the layers' parameters and statistics toward those of another network.

        This is the soft update of a target network. The optimizer's state is unchanged.

        Parameters
        ----------
        source : Network
            It has the same layers.
        fraction : float
            From 0 to 1. Each array becomes (1 − fraction) · itself + fraction · that of `source`.

        Examples
        --------
        >>> import hadamard as hd
        >>> target, source = hd.Network([1, 1]), hd.Network([1, 1])
        >>> source.set_parameters({"dense1.bias": [8.0]})
        >>> target.update_from(source, 0.25)
        >>> target.parameters["dense1.bias"].tolist()
        [2.0]
        """
        if not isinstance(source, Network):
            raise TypeError(f"source must be an hd.Network, not a {type(source).__name__}.")
        if type(fraction) is not float:
            fraction = validate_float("fraction", fraction)
        engines = self._engine, source._engine
        first, second = engines if id(engines[0]) < id(engines[1]) else engines[::-1]  # no deadlock
        with first.activate(), second.activate():
            blend_networks(*engines, fraction)

    def predict(self, x: Any, *, layer: str | None = None) -> Array:
        """Compute the outputs, without dropout and with the running statistics of batch norm.

        Parameters
        ----------
        x : array-like of shape (..., inputs)
            The input rows. The result keeps any leading axes, such as those of a grid.
        layer : str, optional
            Return this layer's output instead, in scaled units. For a dense layer, it is the output
            of its activation.

        Returns
        -------
        array of shape (..., outputs)
            In the array library of `x`, or in NumPy for a list or a data frame.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 1], seed=0)
        >>> net.set_parameters({"dense1.weight": [[2.0]], "dense1.bias": [1.0]})
        >>> net.predict([0.0, 1.0]).tolist()
        [[1.0], [3.0]]
        """
        with self._engine.activate():
            return prediction.predict(self._engine, x, layer)

    def classify(self, x: Any) -> Array:
        """Predict each row's class index.

        Parameters
        ----------
        x : array-like of shape (rows, inputs)
            The input rows.

        Returns
        -------
        array of shape (rows,)
            The index of the largest output. With one output, 1 where it exceeds ½, and otherwise 0.

        Raises
        ------
        ValueError
            After training on targets that are not class indices, one-hot rows, or 0 and 1, unless
            the output is a softmax or the loss is `"binary_cross_entropy"`.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 1], seed=0)
        >>> net.set_parameters({"dense1.weight": [[2.0]], "dense1.bias": [1.0]})
        >>> net.classify([-1.0, 1.0]).tolist()
        [0, 1]
        """
        with self._engine.activate():
            return prediction.classify(self._engine, x)

    def evaluate(
        self, x: Any, y: Any, *, metrics: Sequence[str | Metric] | None = None
    ) -> dict[str, float]:
        """Compute metrics of the predictions, in the data's units and without weights.

        Parameters
        ----------
        x : array-like of shape (rows, inputs)
            The input rows.
        y : array-like
            The targets, as in `fit`.
        metrics : list of str or Metric, optional
            `"accuracy"`, `"rmse"`, `"mae"`, `"r2"` or `hd.Metric` objects. The default is the first
            for classes, and otherwise the other three.

        Returns
        -------
        dict of str to float
            By the metrics' names.

        Examples
        --------
        >>> import hadamard as hd
        >>> hd.Network([1, 1]).evaluate([0.0, 0.0], [1.0, 7.0], metrics=["rmse", "mae"])
        {'rmse': 5.0, 'mae': 4.0}
        """
        with self._engine.activate():
            return evaluation.evaluate(self._engine, x, y, metrics)

    def cost(
        self,
        x: Any = None,
        y: Any = None,
        *,
        constraints: Sequence[Constraint] | None = None,
        jacobian: Any = None,
    ) -> float:
        """Compute the mean loss of these rows in inference mode, penalties included.

        Parameters
        ----------
        x : array-like of shape (rows, inputs)
            The input rows.
        y : array-like
            The targets, as in `fit`.
        constraints, jacobian
            Further terms of the loss, as in `fit`.

        Returns
        -------
        float
            The loss, in scaled units under `standardize`.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 1], seed=0)
        >>> net.set_parameters({"dense1.weight": [[2.0]], "dense1.bias": [1.0]})
        >>> net.cost([1.0], [0.0])
        4.5
        """
        with self._engine.activate():
            return inference.compute_loss(self._engine, x, y, constraints, jacobian)

    def backpropagate(self, x: Any, y: Any) -> list[inference.LayerValues]:
        """Run one forward and one backward pass in inference mode, and return the values.

        Parameters
        ----------
        x : array-like of shape (rows, inputs)
            The input rows.
        y : array-like
            The targets, as in `fit`.

        Returns
        -------
        list of LayerValues
            One for each dense layer.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 1], seed=0)
        >>> net.set_parameters({"dense1.weight": [[2.0]], "dense1.bias": [1.0]})
        >>> [layer] = net.backpropagate([1.0], [0.5])
        >>> layer.name, layer.z.item(), layer.delta.item()
        ('dense1', 3.0, 2.5)
        """
        with self._engine.activate():
            return inference.backpropagate(self._engine, x, y)

    def gradients(
        self,
        x: Any = None,
        y: Any = None,
        *,
        per_sample: bool = False,
        constraints: Sequence[Constraint] | None = None,
        jacobian: Any = None,
    ) -> dict[str, Array]:
        """Compute the gradient of `cost` for each trainable parameter that is not frozen.

        Parameters
        ----------
        x : array-like of shape (rows, inputs)
            The input rows.
        y : array-like
            The targets, as in `fit`.
        per_sample : bool, default=False
            Whether to add a first axis of rows, whose mean is the gradient.
        constraints, jacobian
            Further terms of the loss, as in `fit`.

        Returns
        -------
        dict of str to ndarray
            Keyed like `parameters`.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 1], seed=0)
        >>> net.set_parameters({"dense1.weight": [[2.0]], "dense1.bias": [1.0]})
        >>> net.gradients([2.0], [0.0])["dense1.weight"].tolist()
        [[10.0]]
        """
        with self._engine.activate():
            return inference.compute_gradients(
                self._engine,
                x,
                y,
                constraints,
                jacobian,
                per_sample=validate_bool("per_sample", per_sample),
            )

    def directional_derivative(self, x: Any, y: Any, direction: Mapping[str, Any]) -> float:
        """Compute the derivative of `cost` along a direction in parameter space.

        Parameters
        ----------
        x : array-like of shape (rows, inputs)
            The input rows.
        y : array-like
            The targets, as in `fit`.
        direction : mapping of str to array-like
            Keyed like `gradients`. Omitted keys count as zero. It is scaled to unit length.

        Returns
        -------
        float
            The derivative.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 1], seed=0)
        >>> net.set_parameters({"dense1.weight": [[2.0]], "dense1.bias": [1.0]})
        >>> net.directional_derivative([2.0], [0.0], {"dense1.bias": [-3.0]})
        -5.0
        """
        with self._engine.activate():
            return inference.compute_directional_derivative(self._engine, x, y, direction)

    def jacobian(self, x: Any) -> Array:
        """Compute ∂output/∂input for each row, with one backward pass for each output.

        Parameters
        ----------
        x : array-like of shape (rows, inputs)
            The input rows.

        Returns
        -------
        array of shape (rows, outputs, inputs)
            In the data's units, and in the array library of `x`.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 1], seed=0)
        >>> net.set_parameters({"dense1.weight": [[2.0]], "dense1.bias": [1.0]})
        >>> net.jacobian([5.0]).tolist()
        [[[2.0]]]
        """
        with self._engine.activate():
            return inference.compute_jacobian(self._engine, x)

    def vjp(self, x: Any, output_gradient: Any) -> Backward:
        """Backpropagate the gradient of your own loss through `predict`.

        Parameters
        ----------
        x : array-like of shape (rows, inputs)
            The input rows.
        output_gradient : array-like of shape (rows, outputs)
            The gradient of that loss with respect to `predict(x)`.

        Returns
        -------
        Backward
            `input_gradient` has the shape of `x`. `gradients` has a NumPy array for each trainable
            parameter, summed over the rows, as `apply_gradients` takes them.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 1])
        >>> net.set_parameters({"dense1.weight": [[2.0]]})
        >>> result = net.vjp([5.0], [3.0])
        >>> result.input_gradient.tolist(), result.gradients["dense1.weight"].tolist()
        ([[6.0]], [[15.0]])
        """
        with self._engine.activate():
            return inference.compute_vjp(self._engine, x, output_gradient)

    def as_function(self) -> Callable[[Mapping[str, Array], Array], Array]:
        """Return `predict` as a pure function on the Array API.

        Returns
        -------
        callable
            `function(parameters, x)`, where `parameters` has the keys of `Network.parameters`. It
            computes in the library of its arrays, so it works under `jax.jit`, `jax.grad`,
            `jax.vmap` and PyTorch's autograd. It does not check the values of `x`.

        Examples
        --------
        >>> import hadamard as hd
        >>> import numpy as np
        >>> function = hd.Network([1, 1]).as_function()
        >>> parameters = {"dense1.weight": np.array([[2.0]]), "dense1.bias": np.array([1.0])}
        >>> function(parameters, np.array([[3.0]])).tolist()
        [[7.0]]
        """
        return PureFunction(self._engine.require_state().spec.model)

    def derivative(self, x: Any, *inputs: int) -> Array:
        """Compute a partial derivative of the outputs, like `u.derivative` in a `Constraint`.

        Parameters
        ----------
        x : array-like of shape (rows, inputs)
            The input rows.
        *inputs : int
            The indices of the inputs by which to differentiate, up to four of them.

        Returns
        -------
        array of shape (rows, outputs)
            In the data's units, and in the array library of `x`.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 1], output="exp", seed=0)
        >>> net.set_parameters({"dense1.weight": [[2.0]]})
        >>> net.derivative([0.0], 0, 0, 0).tolist()
        [[8.0]]
        """
        with self._engine.activate():
            return inference.compute_derivative(self._engine, x, inputs)

    def diagnose(
        self,
        x: Any = None,
        y: Any = None,
        *,
        optimizer: Optimizer | None = None,
        batch_size: BatchSize = "auto",
        constraints: Sequence[Constraint] | None = None,
        jacobian: Any = None,
        progress: bool | None = None,
    ) -> diagnosis.Report:
        """Check for vanishing and exploding gradients, and recommend changes.

        It measures the gradients that training would compute, and does not change the network.

        Parameters
        ----------
        x : array-like of shape (rows, inputs)
            The input rows.
        y : array-like
            The targets, as in `fit`.
        optimizer : Optimizer, optional
            Adds a trial: copies of the network train briefly, as it is and with each candidate
            change. It confirms the findings, checks the learning rate, and ranks the remedies.
        batch_size, progress
            For the trial, as in `fit`.
        constraints, jacobian
            Further terms of the loss, as in `fit`.

        Returns
        -------
        Report
            Statistics by layer, and findings. It prints as a table.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, *[8] * 12, 1], activation="sigmoid", jit=False, seed=0)
        >>> net.diagnose([-1.0, 0.0, 1.0], [1.0, 0.0, 2.0]).findings[0].kind
        'vanishing'
        """
        fit_config = FitConfig(
            batch_size=batch_size, constraints=constraints, jacobian=jacobian, progress=progress
        )
        with self._engine.activate():
            if optimizer is None:
                return diagnosis.diagnose(self._engine, x, y, constraints, jacobian)
            return diagnosis.diagnose_by_trial(
                self._engine, x, y, optimizer, fit_config, Network._from_engine
            )

    def find_learning_rate(
        self,
        x: Any = None,
        y: Any = None,
        optimizer: Optimizer | type[Optimizer] = Adam,
        *,
        rates: Iterable[float] | None = None,
        batch_size: BatchSize = "auto",
        constraints: Sequence[Constraint] | None = None,
        jacobian: Any = None,
        progress: bool | None = None,
    ) -> LearningRateSweep:
        """Train a copy of the network at each learning rate for 400 steps, and return the best.

        The copies train together, as in `fit_many`, on a sample of the rows.

        Parameters
        ----------
        x : array-like of shape (rows, inputs)
            The input rows.
        y : array-like
            The targets, as in `fit`.
        optimizer : Optimizer or its class, default=Adam
            An instance keeps all of its arguments but the learning rate.
        rates : list of float, optional
            The learning rates to try. The default is 1e-6, 3e-6, 1e-5 and so on, up to 3.
        batch_size, constraints, jacobian, progress
            As in `fit`.

        Returns
        -------
        LearningRateSweep
            The best rate as `lr`, every loss, and `plot()`. This network is unchanged.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([1, 1], jit=False, seed=0)
        >>> net.find_learning_rate([0.0, 1.0], [1.0, 3.0], hd.SGD, rates=[0.001, 0.1, 10]).lr
        0.1
        """
        fit_config = FitConfig(
            batch_size=batch_size, constraints=constraints, jacobian=jacobian, progress=progress
        )
        with self._engine.activate():
            return diagnosis.find_learning_rate(self._engine, x, y, optimizer, rates, fit_config)

    def pretrain(
        self,
        x: Any,
        *,
        epochs: int = 10,
        batch_size: BatchSize = "auto",
        optimizer: Optimizer | None = None,
        progress: bool | None = None,
    ) -> dict[str, History]:
        """Train each hidden layer in turn as an autoencoder (greedy layer-wise pretraining).

        Parameters
        ----------
        x : array-like of shape (rows, inputs)
            The input rows.
        epochs : int, default=10
            The number of epochs for each layer.
        batch_size, optimizer, progress
            As in `fit`.

        Returns
        -------
        dict of str to History
            Each layer's reconstruction losses, by layer name.

        Examples
        --------
        >>> import hadamard as hd
        >>> net = hd.Network([2, 4, 4, 1], seed=0)
        >>> list(net.pretrain([[0, 1], [1, 0]], epochs=1, progress=False))
        ['dense1', 'dense2']
        """
        epochs = validate_integer("epochs", epochs, minimum=0)
        fit_config = FitConfig(epochs=epochs, batch_size=batch_size, progress=progress)
        with self._engine.activate():
            return pretraining.pretrain(self._engine, x, optimizer, fit_config)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file with all that is needed to predict and to resume training.

        docs/saving.md defines the format. A network can also be pickled.

        Parameters
        ----------
        path : str or path-like
            The file to write. An existing file is replaced atomically, unless it is read-only.

        Examples
        --------
        >>> import hadamard as hd
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     hd.Network([2, 1], seed=7).save(f"{directory}/net.safetensors")
        ...     hd.load(f"{directory}/net.safetensors").seed
        7
        """
        with self._engine.activate():
            storage.save(self._engine, path)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the inference graph as an ONNX model with a dynamic batch axis.

        It needs the `onnx` extra. See docs/onnx.md.

        Parameters
        ----------
        path : str or path-like
            The file to write. An existing file is replaced atomically, unless it is read-only.

        Examples
        --------
        >>> import hadamard as hd
        >>> import onnx
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     hd.Network([2, 1]).export_onnx(f"{directory}/net.onnx")
        ...     onnx.load(f"{directory}/net.onnx").graph.input[0].name
        'input'
        """
        from hadamard.storage.onnx_export import export_onnx  # onnx is an extra

        with self._engine.activate():
            export_onnx(self._engine, path)

    def to_torch(self) -> Any:
        """Copy the layers and their arrays to PyTorch, which must be installed.

        Returns
        -------
        torch.nn.Sequential
            In evaluation mode, on the CPU. It omits the output activation of `"cross_entropy"`,
            `"binary_cross_entropy"` and `"poisson"`, as PyTorch's losses expect. Otherwise its
            output is that of `predict`. See docs/conversion.md.

        Examples
        --------
        >>> import hadamard as hd
        >>> hd.Network([2, 8, 1]).to_torch()[1]  # doctest: +SKIP
        ReLU()
        """
        from hadamard.conversion.torch_export import export_module  # torch is optional

        with self._engine.activate():
            return export_module(self._engine)

    def copy(self) -> Network:
        """Copy the network, with its training state.

        Returns
        -------
        Network
            An independent copy on the same backend.

        Examples
        --------
        >>> import hadamard as hd
        >>> hd.Network([2, 1], seed=7).copy().seed
        7
        """
        return self.to(self._engine.backend_argument)

    def slice_layers(
        self, start: int | str | None = None, stop: int | str | None = None
    ) -> Network:
        """Copy consecutive layers into a new network, such as an autoencoder's decoder.

        Parameters
        ----------
        start, stop : int or str, optional
            The first layer, and the one after the last: names, or indices as in a slice. Indices
            count the layers that `print(net)` lists, without the scaling and the output.

        Returns
        -------
        Network
            It has not trained, and numbers its layers from 1. A slice from the first layer keeps
            the input scaling. One to the end keeps the output, the target scaling and the loss.

        Examples
        --------
        >>> import hadamard as hd
        >>> decoder = hd.Network([8, 4, 2, 4, 8]).slice_layers("dense3")
        >>> decoder.predict([[0.0, 1.0]]).shape
        (1, 8)
        """
        with self._engine.activate():
            return Network._from_description(describe_slice(self._engine, start, stop), {})

    def to(self, backend: str | Namespace) -> Network:
        """Copy the network, with its training state, to a backend.

        Parameters
        ----------
        backend : str or module
            As in `Network`.

        Returns
        -------
        Network
            An independent copy. This network is unchanged.

        Examples
        --------
        >>> import hadamard as hd
        >>> hd.Network([2, 1], seed=7).to("numpy").seed
        7
        """
        return Network._from_engine(self._engine.copy(backend, self.dtype))

    @classmethod
    def _from_engine(cls, engine: Engine) -> Network:
        net = object.__new__(cls)
        net._engine = engine
        return net

    @classmethod
    def _from_description(cls, description: NetworkDescription, options: dict[str, Any]) -> Network:
        net = cls(**description.merge_arguments(options))
        description.load_into(net._engine)
        return net

    def __copy__(self) -> Network:
        """Return an independent copy. Unlike a pickle, it keeps the traces of user code."""
        return self.copy()

    def __deepcopy__(self, memo: object) -> Network:
        return self.__copy__()

    def __getstate__(self) -> Any:
        with self._engine.activate():
            return storage.get_pickle_state(self._engine)

    def __setstate__(self, state: Any) -> None:
        self._engine = storage.restore_engine(state)

    def __repr__(self) -> str:
        return format_network(self._engine)
