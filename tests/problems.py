"""Generated problems, in NumPy.

Every new shape, dtype or static option of the solver costs seconds of compilation. So problems are
padded to `SMALL_SHAPE` or `LARGE_SHAPE`: rows of weight zero and columns of zeros change no result.
"""

import dataclasses

import numpy as np

# (source rows, target rows, columns)
SMALL_SHAPE = (40, 30, 5)
LARGE_SHAPE = (5000, 4500, 6)

DTYPES = [np.float32, np.float64]

CONSTRAINTS = {
    "simplex": {},
    "fraction": {"min_effective_fraction": 0.6},
    "ratio": {"max_weight_ratio": 2.5},
    "both": {"min_effective_fraction": 0.6, "max_weight_ratio": 2.5},
}

# With limits that are never active, one compiled program covers each constraint alone.
ACTIVE_CONSTRAINTS = {
    "fraction": {"min_effective_fraction": 0.6, "max_weight_ratio": 1e3},
    "ratio": {"min_effective_fraction": 1e-3, "max_weight_ratio": 2.5},
    "both": CONSTRAINTS["both"],
}


@dataclasses.dataclass(frozen=True)
class Problem:
    source: np.ndarray
    target: np.ndarray
    source_weights: np.ndarray
    target_weights: np.ndarray
    min_effective_fraction: float | None = None
    max_weight_ratio: float | None = None

    @property
    def reference(self):
        """The normalized source weights u."""
        return self.source_weights / self.source_weights.sum()

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def map_samples(self, function):
        return self.replace(source=function(self.source), target=function(self.target))

    def pad_to_shape(self, shape=SMALL_SHAPE, fill_value=0.0):
        """Add columns of zeros, then rows of weight zero that contain `fill_value`."""
        m, n, d = shape

        def pad_sample(sample, row_count):
            wide = np.pad(sample, [(0, 0), (0, d - sample.shape[1])])
            return np.pad(wide, [(0, row_count - len(sample)), (0, 0)], constant_values=fill_value)

        return self.replace(
            source=pad_sample(self.source, m),
            target=pad_sample(self.target, n),
            source_weights=np.pad(self.source_weights, (0, m - len(self.source))),
            target_weights=np.pad(self.target_weights, (0, n - len(self.target))),
        )

    def drop_masked_rows(self):
        """Drop the rows of weight zero."""
        in_source, in_target = self.source_weights > 0, self.target_weights > 0
        return self.replace(
            source=self.source[in_source],
            target=self.target[in_target],
            source_weights=self.source_weights[in_source],
            target_weights=self.target_weights[in_target],
        )

    def round_to_dtype(self, dtype):
        """Round the arrays to `dtype`, and store them in float64."""
        arrays = {name: getattr(self, name).astype(dtype).astype(float) for name in _ARRAYS}
        return self.replace(**arrays)

    def make_arguments(self, dtype):
        """Return the keyword arguments of `minimize_discrepancy`."""
        arguments = {name: getattr(self, name).astype(dtype) for name in _ARRAYS}
        if self.min_effective_fraction is not None:
            arguments["min_effective_fraction"] = float(self.min_effective_fraction)
        if self.max_weight_ratio is not None:
            arguments["max_weight_ratio"] = float(self.max_weight_ratio)
        return arguments


_ARRAYS = ("source", "target", "source_weights", "target_weights")


def from_samples(source, target, **constraints):
    source, target = np.asarray(source, float), np.asarray(target, float)
    return Problem(source, target, np.ones(len(source)), np.ones(len(target)), **constraints)


def make_shifted(seed, shape=SMALL_SHAPE, shift=1.0, **constraints):
    """Draw a standard normal source, and a target that is a random affine image of another."""
    m, n, d = shape
    rng = np.random.default_rng(seed)
    source = rng.normal(size=(m, d))
    mixing = np.eye(d) + shift * rng.normal(size=(d, d)) / np.sqrt(d)
    offset = 2 * shift * rng.normal(size=d) / np.sqrt(d)
    return from_samples(source, rng.normal(size=(n, d)) @ mixing + offset, **constraints)


def make_weighted(seed, shape=SMALL_SHAPE, **constraints):
    """Draw a `make_shifted` problem with unequal, unnormalized weights on both samples."""
    rng = np.random.default_rng([seed, 1])
    return make_shifted(seed, shape, **constraints).replace(
        source_weights=rng.uniform(0.5, 3, shape[0]), target_weights=rng.uniform(0.5, 3, shape[1])
    )


def make_zero_optimum(seed, shape=SMALL_SHAPE):
    """Draw a problem whose optimum is 0: the target comes from one half of the source's rows."""
    m, n, d = shape
    rng = np.random.default_rng(seed)
    source = rng.normal(size=(m, d))
    upper_half = np.argsort(source[:, 0])[m // 2 :]
    return from_samples(source, source[rng.choice(upper_half, n)])


def replace_entry(array, index, entry):
    """Return a copy of `array` with `entry` at `index`."""
    array = np.array(array)
    array[index] = entry
    return array


def list_invalid_arguments(arguments):
    """List pairs (name, value), each of which makes the valid `arguments` invalid."""
    pairs = []
    for name in ["source", "target"]:
        pairs += [
            (name, replace_entry(arguments[name], (7, 2), x)) for x in [np.nan, np.inf, -np.inf]
        ]
    for name in ["source_weights", "target_weights"]:
        pairs += [(name, replace_entry(arguments[name], 7, x)) for x in [np.nan, np.inf, -1e-3]]
        pairs += [(name, 0 * arguments[name]), (name, -arguments[name])]
    pairs += [("min_effective_fraction", x) for x in [0.0, -0.5, 1.001, np.nan]]
    pairs += [("max_weight_ratio", x) for x in [0.999, -2.0, np.nan]]
    return pairs
