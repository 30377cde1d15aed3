"""Numeric features of the domains: encoding, scaling, reduction and kernel features."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse
from scipy.spatial.distance import pdist
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.impute import SimpleImputer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import _safe_indexing, gen_batches, get_tags
from sklearn.utils.extmath import randomized_svd

from discjax import kernels
from discjax.core.frames import has_strings_or_times, is_missing
from discjax.core.size_buckets import choose_padded_size, pad_to_shape, repeat_last_row
from discjax.core.validation import check_factorization_fits
from discjax.estimators import inputs
from discjax.estimators.fitting import TrainingData
from discjax.estimators.inputs import (
    FloatMatrix,
    FloatVector,
    IndexVector,
    MaskVector,
    NumericTable,
    Table,
    is_sparse,
    sample_rows,
)
from discjax.kernels.embedding import FACTORIZATION_MATRIX_COUNT

MAX_COLUMN_COUNT = 100  # A wider table is projected on its principal axes.
_CLIP_QUANTILES = (0.01, 0.99)
_MAX_COLUMNS_PER_SPLIT = 32
_MAX_PRINCIPAL_AXES_ROW_COUNT = 10_000
_MIN_LEVEL_GROUP_COUNT = 8
_LANDMARKS_PER_FEATURE = 4
_BLOCK_ROW_COUNT = 4096
_FLOAT64_TABLE: Any = np.empty(0)  # gives `check_factorization_fits` its dtype


class ColumnEncoder(NamedTuple):
    """Imputes and flags missing numbers, and assigns a code to each level of a category."""

    input_names: list[str]
    levels: dict[int, dict[Any, int]]  # by column index; None is the level of a missing value
    medians: FloatVector  # of the numeric columns
    flagged_indices: IndexVector  # the numeric columns that have missing values

    @classmethod
    def from_table(
        cls, X: Table, names: list[str], categorical: Collection[int]
    ) -> "ColumnEncoder":
        """Record the levels of the `categorical` columns, and the medians of the others."""
        levels = {}
        for index in sorted(categorical):
            distinct = sorted(dict.fromkeys(_read_levels(X, index)), key=str)
            levels[index] = {level: code for code, level in enumerate(distinct)}
        numbers = _read_numeric_columns(X, "X", categorical)
        is_finite = np.isfinite(numbers)
        columns = (column[mask] for column, mask in zip(numbers.T, is_finite.T, strict=True))
        medians = np.array([np.median(column) if column.size else 0.0 for column in columns])
        return cls(names, levels, medians, np.flatnonzero(~is_finite.all(axis=0)))

    def get_numeric_names(self) -> list[str]:
        """Return the names of the columns of `encode_numbers`."""
        names = [name for index, name in enumerate(self.input_names) if index not in self.levels]
        return names + [f"missingindicator_{names[index]}" for index in self.flagged_indices]

    def get_level_names(self, index: int) -> list[str]:
        """Return a name for each level of a categorical column."""
        return [f"{self.input_names[index]}_{level}" for level in self.levels[index]]

    def get_output_names(self) -> list[str]:
        """Return the names of the columns of `transform`."""
        level_names = (name for index in self.levels for name in self.get_level_names(index))
        return [*self.get_numeric_names(), *level_names]

    def encode_numbers(self, X: Table, name: str) -> FloatMatrix:
        """Impute the numeric columns, and append the indicators of missing values."""
        numbers = _read_numeric_columns(X, name, self.levels)
        is_finite = np.isfinite(numbers)
        indicators = ~is_finite[:, self.flagged_indices]
        return np.hstack([np.where(is_finite, numbers, self.medians), indicators])

    def encode_levels(self, X: Table, index: int) -> IndexVector:
        """Return the codes of a categorical column, with -1 for an unknown level."""
        return np.array([self.levels[index].get(level, -1) for level in _read_levels(X, index)])

    def transform(self, X: Table, name: str) -> NumericTable:
        """Encode the numbers, then each category one-hot. With categories the result is sparse."""
        blocks = [self.encode_numbers(X, name)]
        for index, levels in self.levels.items():
            # The code -1 selects the last row, which is empty.
            identity = sparse.eye_array(len(levels) + 1, len(levels), format="csr")
            blocks.append(identity[self.encode_levels(X, index)])
        return inputs.stack_columns(blocks)


class Category(NamedTuple):
    """A categorical column, with the codes of the source rows followed by the target rows."""

    name: str
    codes: IndexVector
    level_names: list[str]


@dataclass(frozen=True)
class PooledFeatures:
    """Numeric columns of both samples. Every table holds the source rows, then the target rows."""

    data: TrainingData
    raw: NumericTable
    names: list[str]
    is_full_rank: bool  # If so, a dense table is not reduced, however wide it is.
    unmatchable_names: tuple[str, ...] = ()  # indicators that are 0 on the whole source

    def drop_columns(self, names: Collection[str]) -> "PooledFeatures":
        """Remove the named columns, unless none would remain."""
        indices = [index for index, name in enumerate(self.names) if name not in names]
        if len(indices) in (0, len(self.names)):
            return self
        return replace(self, raw=self.raw[:, indices], names=[self.names[i] for i in indices])

    def scale_columns(self, scaling: str | None) -> FloatMatrix:
        """Return the dense table for a value of the estimators' parameter `scaling`."""
        if scaling is None:
            return self._reduce_columns(self.raw)
        if scaling == "standard":
            return self.standardized
        return self.standardized * np.sqrt(self.relevance)

    @property
    def validation_indices(self) -> IndexVector:
        """The validation rows of the source, then those of the target."""
        target_indices = self.data.source_row_count + self.data.target_validation_indices
        return np.r_[self.data.source_validation_indices, target_indices]

    @cached_property
    def standardized(self) -> FloatMatrix:
        """The dense, centered table whose columns have a mean variance of about 1."""
        if is_sparse(self.raw):
            # Dividing by the standard deviation would let the rarest words dominate.
            scaler = preprocessing.MaxAbsScaler().set_output(transform="default")
            table = self._reduce_columns(scaler.fit_transform(_remove_offsets(self.raw)))
        else:
            rows = self.raw[self.validation_indices]
            clipped = np.clip(self.raw, *compute_clip_bounds(rows, margin=3, method="nearest"))
            table = self._reduce_columns(self._fit_scaler(clipped).transform(clipped))
        table = table - table.mean(axis=0)
        return table / (np.sqrt(np.mean(table**2)) or 1)

    @cached_property
    def relevance(self) -> FloatVector:
        """Each standardized column's importance for predicting the label, at most 1."""
        rows = self.standardized[self.data.source_validation_indices]
        importances = compute_importances(self.data, rows)
        return importances / importances.max() if importances.any() else np.ones_like(importances)

    @cached_property
    def mean_shifts(self) -> FloatVector:
        """The target mean minus the source mean of each raw column, in pooled deviations."""
        weights, row_count = self.data.source_weights, self.data.source_row_count
        source_mean = (weights / weights.sum()) @ self.raw[:row_count]
        target_mean = np.asarray(self.raw[row_count:].mean(axis=0, dtype=np.float64)).ravel()
        return (target_mean - source_mean) / self._fit_scaler(self.raw).scale_

    def _fit_scaler(self, table: NumericTable) -> preprocessing.StandardScaler:
        weights = self.data.source_weights
        weights = np.r_[weights / weights.mean(), np.ones(table.shape[0] - len(weights))]
        scaler = preprocessing.StandardScaler(with_mean=not is_sparse(table))
        return scaler.set_output(transform="default").fit(table, sample_weight=weights)

    def _reduce_columns(self, table: NumericTable) -> FloatMatrix:
        if is_sparse(table) or (not self.is_full_rank and table.shape[1] > MAX_COLUMN_COUNT):
            table = table @ _compute_principal_axes(table, MAX_COLUMN_COUNT, self.data.seed)
        return np.asarray(table, np.float64)


class GaussianNystromMap(NamedTuple):
    """Nystrom features of ``exp(-relative_gamma r^2 / median r^2)``, in NumPy to avoid compiling.

    See Williams and Seeger, "Using the Nystrom Method to Speed Up Kernel Machines" (2001).
    """

    center: FloatVector  # avoids cancellation in the distances of a column such as a Unix time
    landmarks: FloatMatrix
    gamma: float
    whitening: FloatMatrix

    @classmethod
    def from_table(
        cls, table: FloatMatrix, landmark_count: int, relative_gamma: float, seed: int
    ) -> "GaussianNystromMap":
        """Sample at most `landmark_count` rows as landmarks."""
        landmarks = sample_rows(table, landmark_count, seed)
        center = landmarks.mean(axis=0)
        landmarks = landmarks - center
        gamma = relative_gamma / _estimate_median_squared_distance(landmarks, seed)
        gram = rbf_kernel(landmarks, gamma=gamma) + 1e-6 * np.eye(len(landmarks))
        # SciPy's solvers use a second BLAS, whose threads would contend with NumPy's.
        return cls(center, landmarks, gamma, np.linalg.inv(np.linalg.cholesky(gram)).T)

    def transform(self, table: FloatMatrix) -> FloatMatrix:
        """Compute the features of each row."""
        return rbf_kernel(table - self.center, self.landmarks, self.gamma) @ self.whitening


def accepts_missing_values(estimator: Any) -> bool:
    """Whether X may hold NaN. Meta-estimators do not report the tag of their learners."""
    transformers, learner = inputs.split_pipeline(estimator)
    nested = inputs.get_nested_learners(learner)
    has_tag = hasattr(learner, "__sklearn_tags__") and get_tags(learner).input_tags.allow_nan
    return bool(transformers or has_tag or (nested and all(map(accepts_missing_values, nested))))


def find_categorical_columns(estimator: Any, X: Table) -> set[int]:
    """Find the indices of the columns that the estimator reads as categories."""
    transformers, learner = inputs.split_pipeline(estimator)
    if transformers:
        return find_text_columns(X) | _find_encoded_columns(transformers, X)
    indices = inputs.find_category_dtype_columns(X)
    declared: Any = getattr(learner, "categorical_features", None)
    if np.ndim(declared) == 1:
        declared = np.asarray(declared)
        if declared.dtype.kind in "UO":
            declared = np.isin(inputs.get_feature_names(X), declared)
        indices |= set((np.flatnonzero(declared) if declared.dtype == bool else declared).tolist())
    nested = (find_categorical_columns(each, X) for each in inputs.get_nested_learners(learner))
    return indices.union(*nested) & set(range(X.shape[1]))


def find_text_columns(X: Table) -> set[int]:
    """Find the indices of the columns that hold strings or have a category dtype."""
    if not inputs.is_dense_table(X):
        return set()
    columns = (inputs.get_column(X, index) for index in range(X.shape[1]))
    return inputs.find_category_dtype_columns(X) | {
        index
        for index, column in enumerate(columns)
        if column.dtype.kind in "OSUT" and has_strings_or_times(column)
    }


def pool_columns(
    data: TrainingData,
    source: Table,
    target: Table,
    names: list[str],
    categorical: Collection[int] | None,
    *,
    is_full_rank: bool,
) -> tuple[PooledFeatures, list[Category]]:
    """Stack both samples, and return their numeric columns and their `categorical` columns.

    Missing values are imputed and flagged. If `categorical` is None, they raise `ValueError`.
    """
    tables = {"X": source, "X_target": target}
    if categorical is None:
        raw = inputs.stack_rows(*(inputs.to_numeric_table(X, name) for name, X in tables.items()))
        if is_sparse(raw):
            used = np.union1d(raw.indices, [0])  # Hashed features leave most columns empty.
            raw, names = raw[:, used], [names[index] for index in used]
            if len(used) <= MAX_COLUMN_COUNT:
                raw = raw.toarray()  # no larger than its reduction would be
        return PooledFeatures(data, raw, names, is_full_rank), []
    for name, table in tables.items():
        _read_numeric_columns(table, name, categorical)  # Stacking could coerce an invalid dtype.
    stacked = inputs.stack_rows(source, target)
    encoder = ColumnEncoder.from_table(stacked, names, categorical)
    raw, numeric_names = encoder.encode_numbers(stacked, "X"), encoder.get_numeric_names()
    first_flag = len(encoder.medians)
    is_in_source = data.source_weights @ raw[: data.source_row_count, first_flag:] > 0
    unmatchable_names = tuple(numeric_names[first_flag + i] for i in np.flatnonzero(~is_in_source))
    categories = [
        Category(names[i], encoder.encode_levels(stacked, i), encoder.get_level_names(i))
        for i in encoder.levels
    ]
    return PooledFeatures(data, raw, numeric_names, is_full_rank, unmatchable_names), categories


def extract_one_hot_blocks(
    features: PooledFeatures, max_column_count: int
) -> tuple[PooledFeatures, list[Category]]:
    """Convert each block of more than `max_column_count` one-hot columns back to a category."""
    raw, names = features.raw, features.names
    is_binary = ((raw != 0) != (raw == 1)).sum(axis=0) == 0
    binary_indices = np.flatnonzero(np.ravel(is_binary)).tolist()
    if len(binary_indices) <= max_column_count:
        return features, []
    indicators = sparse.csc_array(raw[:, binary_indices] != 0)
    categories, extracted_indices = [], []
    block: list[int] = []
    codes = np.zeros(raw.shape[0], int)  # 0 where no column of the block is set
    rows_by_column = np.split(indicators.indices, indicators.indptr[1:-1])
    for index, rows in [*zip(binary_indices, rows_by_column, strict=True), (-1, np.arange(0))]:
        if block and (index != block[-1] + 1 or codes[rows].any()):
            # Rare words can be mutually exclusive too, but they cover few rows.
            covers_most_rows = np.count_nonzero(codes) > len(codes) / 2
            if len(block) > max(max_column_count, _MIN_LEVEL_GROUP_COUNT) and covers_most_rows:
                level_names = [names[each] for each in block]
                name = level_names[0].rsplit("_", 1)[0]
                categories.append(Category(name, codes.copy(), [f"{name}_other", *level_names]))
                extracted_indices += block
            block, codes[:] = [], 0
        block.append(index)
        codes[rows] = len(block)
    remaining = np.setdiff1d(np.arange(len(names)), extracted_indices)
    if not categories or (is_sparse(raw) and len(remaining) > MAX_COLUMN_COUNT):
        return features, []
    raw, names = inputs.to_dense(raw[:, remaining]), [names[index] for index in remaining]
    return replace(features, raw=raw, names=names), categories


def append_indicators(
    features: PooledFeatures, categories: list[Category], max_column_count: float
) -> PooledFeatures:
    """Append indicators of the categories, up to about `max_column_count` columns in total."""
    if not categories:
        return features
    blocks, names, unmatchable = [features.raw], list(features.names), features.unmatchable_names
    # A category with few levels leaves its unused columns to the larger ones.
    for index, category in enumerate(sorted(categories, key=lambda each: len(each.level_names))):
        available_count = max_column_count - len(names) + len(unmatchable)
        max_group_count = max(available_count / (len(categories) - index), _MIN_LEVEL_GROUP_COUNT)
        codes, is_unseen = _replace_unseen_levels(features.data, category.codes)
        block, group_names = _encode_level_groups(
            features.data, codes, category.level_names, max_group_count
        )
        blocks.append(block)
        names += group_names
        if is_unseen.any():
            blocks.append(is_unseen[:, None])
            names.append(f"{category.name}_unseen")
            unmatchable += (names[-1],)
    return replace(features, raw=np.hstack(blocks), names=names, unmatchable_names=unmatchable)


def compute_clip_bounds(
    table: Float[np.ndarray, "row column"],
    *,
    margin: float,
    method: Any,
    weights: FloatVector | None = None,
) -> tuple[Float[np.ndarray, " column"], Float[np.ndarray, " column"]]:
    """Compute bounds that keep an outlier, such as a code of -9999, from setting a column's scale.

    They lie `margin` times the range between the 1% and 99% quantiles outside that range. `method`
    and `weights` are those of `numpy.quantile`.
    """
    lower, upper = np.quantile(table, _CLIP_QUANTILES, axis=0, method=method, weights=weights)
    distance = np.where(upper > lower, margin * (upper - lower), np.inf)
    return lower - distance, upper + distance


def compute_importances(data: TrainingData, table: FloatMatrix) -> FloatVector:
    """Compute each column's importance for the label, on the source validation rows `table`."""
    indices, forest = data.source_validation_indices, make_forest(24, 5, table.shape[1], data.seed)
    forest.fit(table, data.labels.vectors[indices].squeeze(), data.weights[indices])
    return np.fmax(forest.feature_importances_, 0)  # Very uneven weights can round one below 0.


def make_forest(
    tree_count: int, min_leaf_size: int, column_count: int, seed: int
) -> ExtraTreesRegressor:
    """Make extremely randomized trees whose cost per split is bounded on a wide table."""
    max_features = min(column_count, _MAX_COLUMNS_PER_SPLIT)
    return ExtraTreesRegressor(
        tree_count, min_samples_leaf=min_leaf_size, max_features=max_features, random_state=seed
    )


def compute_kernel_features(
    table: FloatMatrix, data: TrainingData, kernel: Any, rank: int | None, *, match_means: bool
) -> FloatMatrix:
    """Compute the features of a pooled table under a value of the parameter `kernel`."""
    if kernel == "linear":
        return _compute_linear_features(table, rank, data.seed, match_means=match_means)
    if kernel == "gaussian" and rank is not None:
        return compute_gaussian_features(table, rank, data.seed)
    if kernel == "gaussian":
        kernel = kernels.Gaussian(np.sqrt(_estimate_median_squared_distance(table, data.seed) / 2))
    samples = np.split(table, [data.source_row_count])
    sizes = [choose_padded_size(len(rows), minimum=64) for rows in samples]
    weights = [pad_to_shape(np.ones(len(x)), size) for x, size in zip(samples, sizes, strict=True)]
    source, target = map(repeat_last_row, samples, sizes)
    padded = kernels.features(
        kernel, source, target, rank=rank, source_weights=weights[0], target_weights=weights[1]
    )
    features = np.vstack([np.asarray(x)[mask > 0] for x, mask in zip(padded, weights, strict=True)])
    if not np.isfinite(features).all():
        raise ValueError("kernel must be finite and positive semi-definite on X and X_target.")
    return features.astype(np.float64)


def compute_gaussian_features(table: FloatMatrix, rank: int, seed: int) -> FloatMatrix:
    """Compute the leading features of the Gaussian kernel, in memory linear in the row count."""
    rank = min(rank, len(table))
    feature_map = GaussianNystromMap.from_table(table, _LANDMARKS_PER_FEATURE * rank, 1.0, seed)
    sample = feature_map.transform(sample_rows(table, _BLOCK_ROW_COUNT, seed))
    axes = _compute_principal_axes(sample, rank, seed)
    blocks = gen_batches(len(table), _BLOCK_ROW_COUNT)
    return np.vstack([feature_map.transform(table[block]) @ axes for block in blocks])


def check_gaussian_features_fit(row_count: int, rank: int) -> None:
    """Raise `ValueError` if `compute_gaussian_features` would run out of memory."""
    rank, landmark_count = min(rank, row_count), min(_LANDMARKS_PER_FEATURE * rank, row_count)
    # The factorization's memory, in matrices of shape (rank, rank).
    matrix_count = FACTORIZATION_MATRIX_COUNT * landmark_count**2 // rank**2
    check_factorization_fits(row_count, _FLOAT64_TABLE, matrix_count=matrix_count, rank=rank)


def _read_numeric_columns(X: Table, name: str, categorical: Collection[int]) -> FloatMatrix:
    """Convert the columns that are not `categorical` to floats, with NaN for a missing value."""
    if len(categorical) == X.shape[1] > 0:
        return np.empty((X.shape[0], 0))
    return inputs.to_numeric_table(inputs.drop_columns(X, categorical), name, allow_nan=True)


def _read_levels(X: Table, index: int) -> list[Any]:
    return [None if is_missing(level) else level for level in inputs.get_column(X, index).tolist()]


def _find_encoded_columns(steps: list[Any], X: Table) -> set[int]:
    """Find the indices of the columns whose values the `steps` pass to a categorical encoder."""
    if not steps or not inputs.is_dense_table(X):
        return set()
    step, *later_steps = steps
    match step:
        case (
            preprocessing.OneHotEncoder()
            | preprocessing.OrdinalEncoder()
            | preprocessing.TargetEncoder()
        ):
            return set(range(X.shape[1]))
        case SimpleImputer() | "passthrough" | None:
            return _find_encoded_columns(later_steps, X)
        case Pipeline():
            return _find_encoded_columns([each for _, each in step.steps] + later_steps, X)
        case FeatureUnion():
            branches = [(each, list(range(X.shape[1]))) for _, each in step.transformer_list]
        case ColumnTransformer():
            branches = [(each, _resolve_column_key(key, X)) for _, each, key in step.transformers]
            remainder = set(range(X.shape[1])).difference(*(indices for _, indices in branches))
            branches.append((step.remainder, sorted(remainder)))
        case _:
            return set()
    # The keys of a later ColumnTransformer refer to the concatenated outputs, not to one branch.
    later_steps = list(takewhile(lambda each: not _has_column_keys(each), later_steps))
    return {
        indices[index]
        for branch, indices in branches
        if indices
        for index in _find_encoded_columns([branch, *later_steps], inputs.take_columns(X, indices))
    }


def _has_column_keys(step: Any) -> bool:
    nested = inputs.get_nested_estimators(step)
    return isinstance(step, ColumnTransformer) or any(map(_has_column_keys, nested))


def _resolve_column_key(key: Any, X: Table) -> list[int]:
    """Return the indices of the columns that a key of a ColumnTransformer selects."""
    index_row = np.arange(X.shape[1])[None]
    if inputs.is_frame(X):
        index_row = type(X)(dict(zip(X.columns, index_row.T, strict=True)))
    with suppress(LookupError, ValueError):  # The key may name the output of an earlier step.
        selected = _safe_indexing(index_row, key(X) if callable(key) else key, axis=1)
        return np.ravel(selected).tolist()
    return []


def _replace_unseen_levels(
    data: TrainingData, codes: IndexVector
) -> tuple[IndexVector, MaskVector]:
    """Replace each level that only the target has by the level of another target row.

    No weights can match such a level, and its discrepancy would dominate that of the others.
    """
    source_codes = codes[: data.source_row_count][data.source_weights > 0]
    is_target = np.arange(len(codes)) >= data.source_row_count
    is_unseen = is_target & ~np.isin(codes, source_codes)
    shared_codes = codes[is_target & ~is_unseen]
    rng, replaced = np.random.default_rng(data.seed), codes.copy()
    shuffled = rng.permutation(shared_codes if shared_codes.size else source_codes)
    replaced[is_unseen] = np.resize(shuffled, is_unseen.sum())
    return replaced, is_unseen


def _encode_level_groups(
    data: TrainingData, codes: IndexVector, level_names: list[str], max_group_count: float
) -> tuple[FloatMatrix, list[str]]:
    """Make an indicator for each level or, if there are too many, for each group of levels.

    Levels with equal ratios of target to source frequency need equal weights, so matching groups
    of similar ratios matches their levels.
    """
    levels, codes = np.unique(codes, return_inverse=True)
    groups = np.arange(len(levels))
    if len(levels) > max_group_count:
        weights, (source, target) = data.source_weights, np.split(codes, [data.source_row_count])
        target_mass = np.bincount(target, minlength=len(levels)) / len(target)
        mass = target_mass + np.bincount(source, weights, len(levels)) / weights.sum()
        ranks = np.unique(target_mass / np.where(mass > 0, mass, 1), return_inverse=True)[1]
        fractions = np.bincount(ranks, mass) / mass.sum()
        bins = (int(max_group_count) * (np.cumsum(fractions) - fractions / 2)).astype(int)
        groups = np.unique(bins[ranks], return_inverse=True)[1]
    _, first_indices, sizes = np.unique(groups, return_index=True, return_counts=True)
    names = [
        level_names[levels[index]] + (f" and {size - 1} more" if size > 1 else "")
        for index, size in zip(first_indices, sizes, strict=True)
    ]
    check_factorization_fits(len(codes), _FLOAT64_TABLE, matrix_count=1, rank=len(names))
    return (groups[codes][:, None] == np.arange(len(names))).astype(np.float64), names


def _remove_offsets(table: NumericTable) -> NumericTable:
    """Subtract its minimum from each sparse column that has no 0, such as a Unix time."""
    is_full = np.bincount(table.indices, minlength=table.shape[1]) == table.shape[0]
    shifted = table.copy()
    shifted.data -= (is_full * table.min(axis=0).toarray().ravel())[table.indices]
    return shifted


def _compute_principal_axes(table: NumericTable, axis_count: int, seed: int) -> FloatMatrix:
    """Compute at most `axis_count` leading eigenvectors of the rows' second moment."""
    rows = sample_rows(table, _MAX_PRINCIPAL_AXES_ROW_COUNT, seed)
    if not is_sparse(rows) and rows.shape[1] <= 4 * MAX_COLUMN_COUNT:
        return np.linalg.eigh(rows.T @ rows)[1][:, : -axis_count - 1 : -1]
    return randomized_svd(rows, axis_count, n_iter=3, random_state=seed)[2].T


def _estimate_median_squared_distance(table: FloatMatrix, seed: int) -> float:
    distances = pdist(sample_rows(table, 128, seed), "sqeuclidean")
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0


def _compute_linear_features(
    table: FloatMatrix, rank: int | None, seed: int, *, match_means: bool
) -> FloatMatrix:
    if match_means:
        table = table - table.mean(axis=0)
    # With a constant column, the second moments include the means.
    constant = np.full((len(table), int(match_means)), table.std(axis=0).max() or 1)
    if rank is not None and table.shape[1] + constant.shape[1] > rank:
        table = table @ _compute_principal_axes(table, rank - constant.shape[1], seed)
    return np.hstack([table, constant])
