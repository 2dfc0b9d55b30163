"""Periodic features of a date: its day of week, day of year and time of day, in UTC."""

from dataclasses import dataclass

import numpy as np

from hadamard.program import Array

SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class Cycle:
    """Encodes the phase of a date within a period, as the sine and cosine of some harmonics."""

    name: str
    period: float  # in seconds
    resolution: float  # a date is first rounded down to a multiple of this many seconds
    harmonic_count: int

    @property
    def feature_suffixes(self) -> list[str]:
        harmonics = range(1, self.harmonic_count + 1)
        return [f"_{self.name}_{wave}{index}" for wave in ("sin", "cos") for index in harmonics]

    @property
    def frequencies(self) -> Array:
        """The angle of each harmonic over one period."""
        return 2 * np.pi * np.arange(1, self.harmonic_count + 1)

    def compute_features(self, seconds: Array) -> Array:
        """Return the features of `seconds` since 1970, as `(features, rows)`. NaN gives zeros."""
        turns = np.floor(seconds / self.resolution) * (self.resolution / self.period)
        angles = self.frequencies[:, None] * (turns - np.floor(turns))
        return np.nan_to_num(np.vstack([np.sin(angles), np.cos(angles)]))


# Three harmonics span every function of the seven days.
_DAY_OF_WEEK = Cycle("day_of_week", 7 * SECONDS_PER_DAY, SECONDS_PER_DAY, 3)
_DAY_OF_YEAR = Cycle("day_of_year", 365.2425 * SECONDS_PER_DAY, SECONDS_PER_DAY, 4)
_TIME_OF_DAY = Cycle("time_of_day", SECONDS_PER_DAY, 1, 4)
_MIN_PERIOD_COUNT = 1.9  # until a cycle has repeated, it cannot be distinguished from a trend


def choose_cycles(range_seconds: float, has_time_of_day: bool) -> tuple[Cycle, ...]:
    """Return the cycles that a column with a range of `range_seconds` covers."""
    cycles = [_DAY_OF_WEEK, _DAY_OF_YEAR]
    if has_time_of_day:
        cycles.append(_TIME_OF_DAY)
    return tuple(cycle for cycle in cycles if range_seconds >= _MIN_PERIOD_COUNT * cycle.period)
