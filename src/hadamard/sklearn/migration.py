"""Loads estimator pickles that were written by commit dfd6b2f.

Those pickles refer to encoder classes that have since been renamed. Each old import path resolves
to a legacy class, which only stores the old attributes. The `__setstate__` of an estimator or a
`TablePreparation` then converts the legacy objects, and estimates the statistics that the old
format lacks.
"""

import sys
from collections import Counter
from types import ModuleType
from typing import Any

import numpy as np
from sklearn.preprocessing import OneHotEncoder

from hadamard.program import Array
from hadamard.sklearn.architecture import Architecture
from hadamard.sklearn.categories import NO_FEATURE, CategoryEncoder
from hadamard.sklearn.defaults import choose_batch_size
from hadamard.sklearn.histogram import Histogram
from hadamard.sklearn.labels import MulticlassEncoder, MultilabelEncoder, MultioutputEncoder
from hadamard.sklearn.parameters import NETWORK_LOSS_NAMES, Hyperparameters
from hadamard.sklearn.piecewise_linear import PiecewiseLinearEncoder
from hadamard.sklearn.summaries import CategorySummary, NumericSummary, Summary
from hadamard.sklearn.target_scaling import TargetStatistics

# The old format has no row count. When training resumes, its statistics count as this many rows.
_ASSUMED_ROW_COUNT = 1000


class _LegacyPiecewiseLinearEncoder:
    centre: float
    spread: float
    knots: Array
    means: Array
    flags_blanks: bool

    def convert(self) -> PiecewiseLinearEncoder:
        return PiecewiseLinearEncoder(
            center=self.centre,
            scale=self.spread,
            knots=self.knots,
            bin_means=self.means,
            has_missing_indicator=self.flags_blanks,
        )


class _LegacyMulticlassEncoder:
    classes: Array

    def convert(self) -> MulticlassEncoder:
        return MulticlassEncoder(self.classes)


class _LegacyMultilabelEncoder:
    outputs: int
    dtype: np.dtype[Any]

    def convert(self) -> MultilabelEncoder:
        return MultilabelEncoder(self.outputs, self.dtype)


class _LegacyMultioutputEncoder:
    columns: tuple[_LegacyMulticlassEncoder, ...]

    def convert(self) -> MultioutputEncoder:
        return MultioutputEncoder(tuple(encoder.convert() for encoder in self.columns))


_LEGACY_CLASSES = {
    "hadamard.sklearn.ramps.Ramps": _LegacyPiecewiseLinearEncoder,
    "hadamard.sklearn.labels.OneLabel": _LegacyMulticlassEncoder,
    "hadamard.sklearn.labels.Indicators": _LegacyMultilabelEncoder,
    "hadamard.sklearn.labels.SeveralLabels": _LegacyMultioutputEncoder,
}


def register_legacy_classes() -> None:
    """Make the old import paths resolve, creating the modules that no longer exist.

    Importing a module first imports its package, so this runs before `pickle` looks up a path.
    """
    for import_path, legacy_class in _LEGACY_CLASSES.items():
        module_name, _, class_name = import_path.rpartition(".")
        module = sys.modules.setdefault(module_name, ModuleType(module_name))
        setattr(module, class_name, legacy_class)


def migrate_preparation_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the pickled `state` of a `TablePreparation` in the current format."""
    if "_suffixes" not in state:
        return state
    state = dict(state)
    suffixes = state.pop("_suffixes")
    encoders: dict[int, PiecewiseLinearEncoder | CategoryEncoder] = {}
    summaries: dict[int, Summary] = {}
    for index, legacy_encoder in state["encoders_"].items():
        if isinstance(legacy_encoder, _LegacyPiecewiseLinearEncoder):
            numeric_encoder = legacy_encoder.convert()
            encoders[index] = numeric_encoder
            summaries[index] = NumericSummary(_estimate_histogram(numeric_encoder))
        else:
            category_encoder = _convert_one_hot_encoder(legacy_encoder, suffixes[index])
            encoders[index] = category_encoder
            summaries[index] = _estimate_category_summary(category_encoder)
    return state | {
        "encoders_": encoders,
        "_summaries": summaries,
        "linear_tails": False,
        "_boundaries": {},  # disables extrapolation, which would change the predictions
        "embed": False,
        "_column_labels": _get_column_labels(state),
        "_row_count": _ASSUMED_ROW_COUNT,
        "_row_count_at_refit": _ASSUMED_ROW_COUNT,
        "_batch_digest": b"",
    }


def migrate_estimator_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the pickled `state` of a classifier or a regressor in the current format."""
    if "_built_with" not in state:
        return state
    input_count = state["network_"].parameters["dense1.weight"].shape[1]
    state = state | {
        "_column_labels": _get_column_labels(state),
        "_target_column_labels": None,
        "_is_constant_input": np.zeros(input_count, bool),
        "_first_row": np.zeros(input_count),
    }
    state["precision"] = "full"
    state["_network_arguments"] = state.pop("_built_with") | {"precision": "full"}
    state |= {
        "n_iter_": len(state["loss_curve_"]),
        "t_": len(state["loss_curve_"]) * _ASSUMED_ROW_COUNT,
        "validation_scores_": None,
        "_architecture": _restore_architecture(state),
        "_saved_run": None,
        "_uncertainty": None,
    }
    if "_labels" in state:
        state["_label_encoder"] = state.pop("_labels").convert()
    if "target_scale_" in state:
        offset, scale = state["target_offset_"], state["target_scale_"]
        mean = scale if state["_network_arguments"]["loss"] == "poisson" else offset
        state["_target_statistics"] = TargetStatistics(
            _ASSUMED_ROW_COUNT, mean, scale**2, mean - scale, mean + scale
        )
    return state


def _restore_architecture(state: dict[str, Any]) -> Architecture:
    arguments = state["_network_arguments"]
    *_, output_bias = state["network_"].parameters.values()
    if "_labels" in state:
        loss = state["_labels"].convert().loss
    else:
        loss = NETWORK_LOSS_NAMES[arguments["loss"]]
    hyperparameters = Hyperparameters()
    vars(hyperparameters).update(arguments)
    batch_size = state["batch_size"]
    if batch_size == "auto":
        batch_size = choose_batch_size(_ASSUMED_ROW_COUNT)
    return hyperparameters._create_architecture(
        state["_is_constant_input"], (), len(output_bias), loss, batch_size, is_averaged=False
    )


def _get_column_labels(state: dict[str, Any]) -> tuple[str, ...] | None:
    return tuple(state["feature_names_in_"]) if "feature_names_in_" in state else None


def _estimate_histogram(encoder: PiecewiseLinearEncoder) -> Histogram:
    """Interpolate between the knots, or else between the 10th, 50th and 90th percentiles."""
    if np.isinf(encoder.scale):  # every training value was missing
        return Histogram.from_numbers(np.full(_ASSUMED_ROW_COUNT, np.nan))
    quantiles = encoder.knots
    if not len(quantiles):
        quantiles = encoder.center + encoder.scale * np.array([-1.28, 0, 1.28])
    ranks = np.linspace(0, len(quantiles) - 1, _ASSUMED_ROW_COUNT)
    sample = np.interp(ranks, range(len(quantiles)), quantiles)
    values, counts = np.unique(sample, return_counts=True)
    return Histogram(values, counts, int(encoder.has_missing_indicator), is_exact=False)


def _convert_one_hot_encoder(encoder: OneHotEncoder, suffixes: list[str]) -> CategoryEncoder:
    categories = encoder.categories_[0]
    column_indices = encoder.transform(categories[:, None]).nonzero()[1].tolist()
    feature_indices = dict(zip(categories.tolist(), column_indices, strict=True))
    has_infrequent = encoder.infrequent_categories_[0] is not None
    unseen_index = len(suffixes) - 1 if has_infrequent else NO_FEATURE
    return CategoryEncoder(feature_indices, suffixes, unseen_index, matches_variants=False)


def _estimate_category_summary(encoder: CategoryEncoder) -> CategorySummary:
    """Assume equal counts for the frequent categories, and one row for each infrequent one."""
    frequent_count = max(5, _ASSUMED_ROW_COUNT // encoder.feature_count)
    counts = {
        text: 1 if index == encoder.unseen_index else frequent_count
        for text, index in encoder.feature_indices.items()
    }
    return CategorySummary(Counter(counts), is_declared_categorical=True)
