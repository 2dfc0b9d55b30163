"""The built-in optimizers, by their `kind` in the file format."""

from typing import Any

from hadamard.equations.lbfgs import LBFGS
from hadamard.equations.levenberg_marquardt import LevenbergMarquardt
from hadamard.equations.optimizers import SGD, Adam, AdamW, RMSProp
from hadamard.equations.proximal import ProximalAdamW
from hadamard.equations.soap import SOAP

# The kinds that format version 1 has.
VERSION_1_OPTIMIZERS: dict[str, Any] = {
    "sgd": SGD,
    "adam": Adam,
    "adamw": AdamW,
    "rmsprop": RMSProp,
}
BUILT_IN_OPTIMIZERS = VERSION_1_OPTIMIZERS | {
    "soap": SOAP,
    "proximal_adamw": ProximalAdamW,
    "lbfgs": LBFGS,
    "levenberg_marquardt": LevenbergMarquardt,
}
