"""The interface of an optimizer."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, Self, cast

from hadamard.equations.configurable import check_fields_are_compared, replace_fields
from hadamard.program import Array, Arrays, Namespace, Shape
from hadamard.utils.validation import validate_bool, validate_float

type Rate = float | Callable[[int], float]


@dataclass(frozen=True)
class Optimizer:
    """Base class of all optimizers, built-in and user-defined.

    A subclass is a frozen dataclass that implements `compute_update`. If it keeps arrays between
    steps, it lists them in `state_names`. An optimizer holds no state itself: the network does.

    Parameters
    ----------
    lr : float, schedule or callable
        The learning rate: a number, `Cosine`, `StepDecay`, `WarmUp`, or a function of `net.steps`.
    weight_decay : float, default=0
        Adds `weight_decay * parameter` to each gradient.
    maximize : bool, default=False
        Negates each gradient, for gradient ascent. It cannot be combined with `l1`, `l2` or
        `patience`.

    Attributes
    ----------
    state_names : tuple of str
        Class attribute or property. The arrays that are kept for each parameter. They start at 0.

    Examples
    --------
    >>> import hadamard as hd
    >>> from dataclasses import dataclass
    >>> @dataclass(frozen=True)
    ... class AdaGrad(hd.Optimizer):
    ...     state_names = ("total",)
    ...
    ...     def compute_update(self, xp, gradient, state, coefficients):
    ...         total = state["total"] + gradient**2
    ...         return coefficients["lr"] * gradient / xp.sqrt(total + 1e-30), {"total": total}
    >>> hd.descend(lambda point: 2 * point, 1.0, AdaGrad(0.5), 1).tolist()
    [1.0, 0.5]
    """

    lr: Rate
    _: KW_ONLY
    weight_decay: float = 0.0
    maximize: bool = False

    custom_object_kind: ClassVar[str] = "optimizer"
    is_full_batch: ClassVar[bool] = False  # see full_batch.py
    # Whether a state array stays valid when a change of arguments adds or resizes another.
    has_independent_state: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not callable(self.lr):
            self._validate_floats("lr")
        self._validate_floats("weight_decay")
        self._validate_bools("maximize")
        check_fields_are_compared(cast(Hashable, type(self)))
        state_names: object = type(self).state_names
        if isinstance(state_names, str):
            raise TypeError(
                f"{type(self).__name__}.state_names must be a tuple, not the string "
                f"{state_names!r}. Write ({state_names!r},)."
            )

    @property
    def state_names(self) -> tuple[str, ...]:
        return ()

    def compute_update(
        self, xp: Namespace, gradient: Array, state: Arrays, coefficients: Arrays
    ) -> tuple[Array, Arrays]:
        """Compute one parameter's update.

        Parameters
        ----------
        xp : namespace
            The Array API namespace to compute with.
        gradient : array
            The parameter's gradient, after penalties, clipping and weight decay.
        state : mapping of str to array
            The parameter's arrays, by the names in `state_names`.
        coefficients : mapping of str to scalar
            This step's values from `compute_coefficients`.

        Returns
        -------
        update : array
            The amount to subtract from the parameter.
        state : mapping of str to array
            The arrays for the next step.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement compute_update.")

    def compute_coefficients(self, lr: Array, count: Array) -> dict[str, Array]:
        """Return the scalars that change at each step. The default is `{"lr": lr}`.

        It runs on the host, on numbers or NumPy arrays. `count` numbers the updates from 1.
        """
        return {"lr": lr}

    def get_state_shapes(self, parameter_shape: Shape) -> dict[str, Shape]:
        """Return the shape of each array in `state_names`. The default is the parameter's."""
        return dict.fromkeys(self.state_names, parameter_shape)

    def initialize_state(self, parameter_shape: Shape) -> dict[str, Array]:
        """Return the initial NumPy values of those of a parameter's arrays that are not zero."""
        return {}

    def get_global_state_shapes(self, parameter_count: int) -> dict[str, Shape]:
        """Return the shapes of a full-batch optimizer's arrays, which belong to no parameter."""
        return {}

    def find_next_refresh(self, count: int) -> float:
        """Return the first update count above `count` after which `refresh_state` is due."""
        return math.inf

    def refresh_state(self, xp: Namespace, state: Arrays) -> Arrays:
        """Return replacements for some of a parameter's arrays.

        It runs between compiled steps, so it may use the whole Array API, such as `xp.linalg`.
        """
        return {}

    def apply_update(
        self, xp: Namespace, parameter: Array, gradient: Array, state: Arrays, coefficients: Arrays
    ) -> tuple[Array, Arrays]:
        """Return the next parameter and state. Override it for a rule that reads the parameter."""
        gradient = -gradient if self.maximize else gradient
        if self.weight_decay:
            parameter, gradient = self._apply_decay(parameter, gradient, coefficients)
        result = self.compute_update(xp, gradient, state, coefficients)
        update, next_state = self._validate_update(result, state)
        return parameter - update, next_state

    def get_config(self) -> dict[str, Any]:
        """Return the arguments to save in addition to `lr`, by default the dataclass fields."""
        base_names = [field.name for field in fields(Optimizer)]
        subclass_fields = fields(self)[len(base_names) :]
        names = [field.name for field in subclass_fields if field.init] + base_names
        return {name: getattr(self, name) for name in names if name != "lr"}

    @classmethod
    def from_config(cls, lr: Rate, config: Mapping[str, Any]) -> Self:
        """Return an optimizer from its learning rate and the result of `get_config`."""
        return cls(lr, **config)

    def get_typical_lr(self) -> float:
        """Return the highest learning rate that `diagnose` recommends."""
        return 1e-3

    def _validate_update(self, result: object, state: Arrays) -> tuple[Array, Arrays]:
        match result:
            case (update, Mapping() as next_state):
                if next_state.keys() == state.keys():
                    return update, next_state
                raise ValueError(
                    f"{type(self).__name__}.compute_update returned the state {list(next_state)}, "
                    f"but state_names is {list(state)}. Return one array for each name."
                )
        raise TypeError(
            f"{type(self).__name__}.compute_update returned {type(result).__name__}. "
            "Return (update, state), where state is {} if the optimizer has none."
        )

    def _apply_decay(
        self, parameter: Array, gradient: Array, coefficients: Arrays
    ) -> tuple[Array, Array]:
        return parameter, gradient + self.weight_decay * parameter

    def _validate_floats(self, *names: str, limit: float = math.inf) -> None:
        for name in names:
            argument = f"{type(self).__name__}'s {name}"
            value = validate_float(argument, getattr(self, name), limit=limit)
            object.__setattr__(self, name, value)

    def _validate_bools(self, *names: str) -> None:
        for name in names:
            value = validate_bool(f"{type(self).__name__}'s {name}", getattr(self, name))
            object.__setattr__(self, name, value)


def replace_lr(optimizer: Optimizer, lr: Rate) -> Optimizer:
    """Return a copy of `optimizer` with this learning rate, without calling its constructor."""
    return replace_fields(optimizer, lr=lr)
