"""The public functions that take or return a `Network`."""

import os
from collections.abc import Iterable
from typing import Any

from hadamard import storage
from hadamard.diagnosis.monitor import Monitor
from hadamard.equations.losses import Loss
from hadamard.equations.optimizer import Optimizer
from hadamard.network import Network
from hadamard.program import Namespace
from hadamard.results.history import History
from hadamard.runtime.gradient_check import compute_gradient_error
from hadamard.training.ensemble import fit_ensemble


def load(
    path: str | os.PathLike[str],
    *,
    backend: str | Namespace = "numpy",
    custom: Iterable[Any] = (),
    precision: str | None = None,
    threads: int | None = None,
    devices: Any = None,
    jit: bool | None = None,
) -> Network:
    """Load a network that `Network.save` wrote.

    Parameters
    ----------
    path : str or path-like
        The file to read.
    backend : str or module, default="numpy"
        As in `Network`.
    custom : list, optional
        The user-defined activations and loss that the network uses, and the classes of its
        user-defined layers and optimizer. A file holds no code.
    precision, jit
        As in `Network`. The defaults are the saved values.
    threads, devices
        As in `Network`.

    Returns
    -------
    Network
        The network, ready to predict or to resume training.

    Examples
    --------
    >>> import hadamard as hd
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     hd.Network([2, 1], dtype="float64").save(f"{directory}/net.safetensors")
    ...     hd.load(f"{directory}/net.safetensors").dtype
    'float64'
    """
    options = {"precision": precision, "threads": threads, "devices": devices, "jit": jit}
    return Network._from_engine(storage.load(path, backend, custom, **options))


def from_torch(module: Any, *, loss: str | Loss, **options: Any) -> Network:
    """Copy the architecture and the weights of a PyTorch model.

    Parameters
    ----------
    module : torch.nn.Sequential
        Its output precedes the output activation of `loss`, as logits do. docs/conversion.md lists
        the supported modules. Any other raises an error that names it.
    loss : str or Loss
        As in `Network`.
    **options
        Other arguments of `Network`, such as `backend`. The default `dtype` is the module's.

    Returns
    -------
    Network
        It predicts as the module does in evaluation mode.

    Examples
    --------
    >>> import hadamard as hd
    >>> from torch import nn  # doctest: +SKIP
    >>> hd.from_torch(nn.Sequential(nn.Linear(4, 3)), loss="cross_entropy").steps  # doctest: +SKIP
    0
    """
    from hadamard.conversion.torch_import import describe_module  # torch is optional

    return Network._from_description(describe_module(module, loss), options)


def from_sklearn(mlp: Any, **options: Any) -> Network:
    """Copy the architecture, the weights and the loss of a scikit-learn model.

    Parameters
    ----------
    mlp : MLPClassifier or MLPRegressor
        A fitted model from `sklearn.neural_network`.
    **options
        Other arguments of `Network`, such as `backend`. The default `dtype` is that of the weights.

    Returns
    -------
    Network
        Its classes are indices into `mlp.classes_`.

    Examples
    --------
    >>> import hadamard as hd
    >>> from sklearn.neural_network import MLPRegressor
    >>> mlp = MLPRegressor(hidden_layer_sizes=[3]).partial_fit([[0.0], [1.0]], [1.0, 3.0])
    >>> hd.from_sklearn(mlp).parameters["dense1.weight"].shape
    (3, 1)
    """
    from hadamard.conversion.sklearn_import import describe_mlp  # scikit-learn is an extra

    return Network._from_description(describe_mlp(mlp), options)


def fit_many(
    nets: Iterable[Network],
    x: Any = None,
    y: Any = None,
    *,
    optimizers: Iterable[Optimizer | None] | None = None,
    rows: Iterable[Any] | None = None,
    optimizer: Optimizer | None = None,
    **options: Any,
) -> list[History]:
    """Train an ensemble or a hyperparameter sweep on one copy of the data.

    Each network ends as its own `fit` would leave it. If one diverges, its history's `error` is
    set and the others continue. See docs/many.md.

    Parameters
    ----------
    nets : list of Network
        Networks with the same architecture and backend.
    x : array-like of shape (rows, inputs)
        The input rows.
    y : array-like
        The targets, as in `fit`.
    optimizers : list of Optimizer, optional
        One for each network.
    rows : list, optional
        Each network's training rows: indices, a boolean mask, a slice, or `None` for all.
    optimizer : Optimizer, optional
        One optimizer for all networks, in place of `optimizers`.
    **options
        Any other arguments of `Network.fit`. They apply to every network, but `checkpoint` is a
        list with a path for each, and `loss_parameters` may be such a list too.

    Returns
    -------
    list of History
        One for each network.

    Examples
    --------
    >>> import hadamard as hd
    >>> nets = [hd.Network([1, 1], seed=0) for _ in range(2)]
    >>> slow, fast = hd.fit_many(nets, [0, 1], [1, 3], optimizers=[hd.SGD(0.01), hd.SGD(0.5)])
    >>> fast.loss[-1] < slow.loss[-1]
    True
    """
    if not isinstance(nets, Iterable):
        raise TypeError(f"nets must be a list of networks, not a {type(nets).__name__}.")
    nets = list(nets)
    for index, net in enumerate(nets):
        if not isinstance(net, Network):
            raise TypeError(f"nets[{index}] is a {type(net).__name__}, not an hd.Network.")
    engines = [net._engine for net in nets]
    if options.get("checkpoint") is not None:
        options["checkpoint"] = storage.open_checkpoints(options["checkpoint"], len(nets))
    return fit_ensemble(engines, nets, x, y, optimizers, rows, optimizer, options, Monitor)


def check_gradients(net: Network, x: Any, y: Any) -> float:
    """Compare a network's gradients with central finite differences, in float64.

    The gradients are computed on the network's backend, and up to 48 entries of each parameter
    are checked. The rounding error of the differences is subtracted. At a non-differentiable
    point, such as ReLU's zero, either one-sided derivative is accepted.

    Parameters
    ----------
    net : Network
        The network to check. It is not changed.
    x : array-like of shape (rows, inputs)
        The input rows.
    y : array-like
        The targets, as in `fit`.

    Returns
    -------
    float
        The largest error, relative to each parameter's largest gradient. Correct derivatives
        give less than 1e-6, and often 0.

    Examples
    --------
    >>> import hadamard as hd
    >>> hd.check_gradients(hd.Network([1, 4, 1], seed=0), [1.0, 2.0], [0.0, 1.0]) < 1e-6
    True
    """
    if not isinstance(net, Network):
        raise TypeError(f"net must be an hd.Network, not {net!r}.")
    return compute_gradient_error(net._engine, x, y)
