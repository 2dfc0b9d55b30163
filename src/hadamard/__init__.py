"""Dense neural networks trained on fused kernels, from equations written once."""

from importlib.metadata import version as _get_version

from hadamard.api import check_gradients, fit_many, from_sklearn, from_torch, load
from hadamard.equations.activations import Activation, LeakyReLU
from hadamard.equations.encodings import Embedding, FourierFeatures, HashGrid
from hadamard.equations.layer import Backward, Forward, Layer
from hadamard.equations.layers import BatchNorm, Dense, Dropout, LayerNorm, Residual, Sine
from hadamard.equations.lbfgs import LBFGS
from hadamard.equations.levenberg_marquardt import LevenbergMarquardt
from hadamard.equations.losses import Loss, Quantile
from hadamard.equations.metrics import Metric
from hadamard.equations.optimizer import Optimizer
from hadamard.equations.optimizers import SGD, Adam, AdamW, RMSProp
from hadamard.equations.schedules import Cosine, StepDecay, WarmUp
from hadamard.equations.soap import SOAP
from hadamard.errors import BackendError, DivergenceError
from hadamard.model.constraints import Constraint
from hadamard.network import Network
from hadamard.results.history import History
from hadamard.training.minimize import descend

__version__ = _get_version("hadamard")

__all__ = [
    "LBFGS",
    "SGD",
    "SOAP",
    "Activation",
    "Adam",
    "AdamW",
    "BackendError",
    "Backward",
    "BatchNorm",
    "Constraint",
    "Cosine",
    "Dense",
    "DivergenceError",
    "Dropout",
    "Embedding",
    "Forward",
    "FourierFeatures",
    "HashGrid",
    "History",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "LevenbergMarquardt",
    "Loss",
    "Metric",
    "Network",
    "Optimizer",
    "Quantile",
    "RMSProp",
    "Residual",
    "Sine",
    "StepDecay",
    "WarmUp",
    "check_gradients",
    "descend",
    "fit_many",
    "from_sklearn",
    "from_torch",
    "load",
]
