"""Validation and inspection of the caller's inputs: labels, tables and the wrapped estimator.

A table keeps its container type, since a Pipeline may depend on it. The other modules test for
SciPy's sparse storage and for data frames only through this one. A learner is the estimator that
predicts: the last step of a Pipeline, or else the estimator itself.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, time, timedelta
from typing import Any

import narwhals as nw
import numpy as np
from jaxtyping import Bool, Float, Integer
from narwhals.dependencies import is_into_dataframe, is_pandas_like_dataframe, is_pandas_like_series
from scipy import sparse
from sklearn.pipeline import Pipeline
from sklearn.utils import check_array, get_tags

from discjax.core import frames

type Table = Any  # an array, a sparse matrix, a pandas or polars frame, or a sequence of texts
type NumericTable = Any  # a two-dimensional float array or a CSR matrix
# NumPy arrays. "_" is an axis of any size.
type FloatVector = Float[np.ndarray, " _"]
type FloatMatrix = Float[np.ndarray, "_ _"]
type FloatArray = Float[np.ndarray, "..."]
type IndexVector = Integer[np.ndarray, " _"]
type MaskVector = Bool[np.ndarray, " _"]

_NON_NUMERIC_TYPES = (str, bytes, date, time, timedelta, np.datetime64, np.timedelta64)


def validate_target(X: Table, X_target: Any) -> Table:
    """Convert `X_target` to a table with the container type, columns and column order of X."""
    target = to_table(_unwrap_argument(X_target))
    target = frames.select_columns("X_target", target, frames.ColumnNames.from_table(X))
    if not target.shape or target.shape[1:] != X.shape[1:]:
        raise ValueError(
            f"X_target has shape {target.shape}, but X has shape {X.shape}: they need the same"
            " columns. After other steps of a Pipeline, set its transform_input=['X_target']."
        )
    if target.shape[0] == 0:
        raise ValueError("X_target has no rows.")
    return _convert_container(target, like=X)


def validate_sample_weight(sample_weight: Any, row_count: int) -> FloatVector:
    """Return a float64 copy of `sample_weight`, or ones if it is None."""
    if sample_weight is None:
        return np.ones(row_count)
    if np.isscalar(sample_weight):
        sample_weight = np.full(row_count, sample_weight)
    check_unmasked(sample_weight, "sample_weight")
    check_numeric(sample_weight, "sample_weight")
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, copy=True, input_name="sample_weight"
    )
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {row_count} rows.")
    if np.any(weights < 0):
        raise ValueError("sample_weight has negative entries.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero.")
    return weights


def validate_labels(y: Any, name: str, *, is_classification: bool) -> np.ndarray:
    """Convert labels to an array without missing values. Error messages call it `name`."""
    check_unmasked(y, name)
    if not is_classification:
        check_numeric(y, name)
    dtype = None if is_classification else "numeric"
    return check_array(y, ensure_2d=False, dtype=dtype, input_name=name)


def align_target_labels(y_target: Any, X_target: Any, y: Any) -> Any:
    """Order the columns of `y_target` as in y, and check its row order against `X_target`."""
    y_target = _unwrap_argument(y_target)
    check_row_order(X_target=_unwrap_argument(X_target), y_target=y_target)
    return frames.select_columns("y_target", y_target, frames.ColumnNames.from_table(y))


def validate_target_labels(
    y_target: Any, y: np.ndarray, row_count: int, *, is_classification: bool
) -> tuple[IndexVector, np.ndarray]:
    """Return the indices of the labeled target rows, and their labels."""
    if y_target is None:
        return np.arange(0), y[:0]
    if not is_classification:
        check_numeric(y_target, "y_target")
    entries = _to_object_array(y_target)
    if entries.shape != (row_count, *y.shape[1:]):
        raise ValueError(
            f"y_target has shape {entries.shape}, not {(row_count, *y.shape[1:])}: it needs an"
            " entry for each row of X_target, with NaN or None where the label is unknown. If"
            " cross-validation sliced it, pass y_target=(labels,)."
        )
    missing_mask = np.reshape([frames.is_missing(label) for label in entries.flat], entries.shape)
    if is_classification and -1 not in y.ravel().tolist():  # scikit-learn's code for "unlabeled"
        missing_mask[~missing_mask] = entries[~missing_mask] == -1
    indices = np.flatnonzero(~to_columns(missing_mask).any(axis=1))
    if not indices.size:
        return indices, y[:0]
    labels = entries[indices].tolist()
    labels = validate_labels(labels, "y_target", is_classification=is_classification)
    if not is_classification:
        return indices, labels
    if isinstance(labels.flat[0], str) != isinstance(y.flat[0], str):
        raise ValueError("y and y_target must both hold strings, or both hold numbers.")
    # A NaN entry converts integer classes to floats, so restore the dtype of y.
    is_lossless = y.dtype.kind in "biu" and np.array_equal(labels.astype(y.dtype), labels)
    return indices, labels.astype(y.dtype) if is_lossless else labels


def encode_labels(labels: Any, name: str, keep_mask: MaskVector) -> tuple[np.ndarray, IndexVector]:
    """Return the sorted distinct labels of the rows in `keep_mask`, and each such row's code."""
    array = np.asarray(labels)
    if array.shape not in (keep_mask.shape, (*keep_mask.shape, 1)):
        raise ValueError(
            f"{name} must hold one label for each of the {len(keep_mask)} rows of X, but its shape"
            f" is {array.shape}."
        )
    try:
        distinct, codes = np.unique(array.ravel()[keep_mask], return_inverse=True)
    except TypeError as error:
        raise ValueError(f"{name} has missing labels, or mixes numbers with strings.") from error
    # In an array of strings, NumPy has converted NaN to "nan".
    if any(map(frames.is_missing, set(_to_object_array(labels).ravel()[keep_mask]))):
        raise ValueError(f"{name} has missing labels (None, NaN or masked).")
    if distinct.dtype.kind == "M":  # At a finer resolution, `tolist` converts dates to integers.
        distinct = distinct.astype("datetime64[us]")
    return distinct, codes


def check_row_order(**arguments: Any) -> None:
    """Raise `ValueError` if the pandas index of one argument is a permutation of another's.

    Other indexes pair by position, since a fold of a default index is no longer a default index.
    """
    frames.check_same_rows(allow_other_labels=True, **arguments)


def check_unmasked(values: Any, name: str) -> None:
    """Raise `ValueError` if `values` is a NumPy masked array with masked entries."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(
            f"{name} has {np.ma.count_masked(values)} masked entries, but every row needs a value."
            " Remove those rows."
        )


def check_numeric(values: Any, name: str) -> None:
    """Raise `TypeError` for strings and datetimes, which NumPy would convert to numbers."""
    if is_sparse(values):
        return
    values = to_table(values)
    array = frames.convert_frame(name, values)
    if not isinstance(array, np.ndarray) or array.dtype.kind in "biufc" or not array.size:
        return
    columns = to_columns(np.atleast_1d(array)).T
    for column_name, column in zip(get_feature_names(values) or [""], columns, strict=False):
        entry = next((each for each in column if isinstance(each, _NON_NUMERIC_TYPES)), None)
        if entry is not None:
            subject = f"its column {column_name!r}" if column_name else "it"
            raise TypeError(f"{name} must hold real numbers, but {subject} holds {entry!r}")


def to_table(X: Any) -> Table:
    """Convert X to a container that has a shape and supports `take_rows`."""
    if is_sparse(X):
        return X.tocsr()
    if is_frame(X) or is_pandas_like_series(X):
        return X
    if isinstance(X, list | tuple) and X and isinstance(X[0], str):
        return np.array(X, dtype=object)  # A string dtype would pad every text to the longest.
    return np.asarray(fill_masked(X))


def to_numeric_table(X: Table, name: str, *, allow_nan: bool = False) -> NumericTable:
    """Convert X to a float array or CSR matrix, which is finite unless `allow_nan`."""
    try:
        check_numeric(X, name)
        return check_array(
            X,
            accept_sparse="csr",
            dtype=[np.float64, np.float32],
            ensure_all_finite=not allow_nan,
            input_name=name,
        )
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"{name} must be a table of {'' if allow_nan else 'finite '}numbers; to impute or"
            f" encode it, make the estimator a Pipeline. {error}"
        ) from error


def to_dense(X: Table) -> np.ndarray:
    """Convert a table of any storage to a NumPy array."""
    return X.toarray() if is_sparse(X) else np.asarray(X)


def to_array_semantics(X: NumericTable) -> NumericTable:
    """Convert a sparse matrix to a sparse array, whose ``*`` is elementwise as in NumPy."""
    return sparse.csr_array(X) if is_sparse(X) else X


def to_columns(y: Any) -> np.ndarray:
    """Reshape labels or predictions to one column for each output."""
    return np.asarray(y).reshape(len(y), -1)


def fill_masked(values: Any) -> Any:
    """Replace the masked entries of a NumPy masked array: numbers by NaN, and others by None."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if not np.ma.is_masked(values):
        return values.data
    if values.dtype.kind in "biuf":
        return np.where(values.mask, np.nan, values.data)
    return np.where(values.mask, np.array(None), values.data.astype(object))


def is_sparse(X: Any) -> bool:
    """Whether X is a SciPy sparse matrix or sparse array."""
    return sparse.issparse(X)


def is_frame(X: Any) -> bool:
    """Whether X is a data frame."""
    return is_into_dataframe(X)


def is_dense_table(X: Table) -> bool:
    """Whether X is two-dimensional and not sparse, so that it may hold categories and NaN."""
    return len(X.shape) == 2 and not is_sparse(X)


def get_feature_names(X: Table) -> list[str]:
    """Return a frame's column labels as strings, or x0, x1 and so on for another table."""
    if is_frame(X):
        return list(map(str, frames.get_column_names(X)))
    return [f"x{index}" for index in range(X.shape[1])] if len(X.shape) == 2 else []


def get_column(X: Table, index: int) -> np.ndarray:
    """Return one column of a dense table as a NumPy array."""
    return nw.from_native(X)[:, index].to_numpy() if is_frame(X) else X[:, index]


def find_category_dtype_columns(X: Table) -> set[int]:
    """Find the indices of a frame's columns that have a category dtype."""
    dtypes = nw.from_native(X).schema.dtypes() if is_frame(X) else []
    return {index for index, dtype in enumerate(dtypes) if dtype in (nw.Categorical, nw.Enum)}


def take_rows(X: Table, indices: IndexVector) -> Table:
    """Select rows by position."""
    wrapped = nw.from_native(X, allow_series=True, pass_through=True)
    return nw.to_native(wrapped[indices], pass_through=True)


def take_columns(X: Table, indices: list[int]) -> Table:
    """Select columns by position."""
    return nw.to_native(nw.from_native(X, pass_through=True)[:, indices], pass_through=True)


def drop_columns(X: Any, indices: Collection[int]) -> Table:
    """Remove columns by position."""
    if not indices:
        return X
    X = to_table(X)
    return take_columns(X, [index for index in range(X.shape[-1]) if index not in indices])


def sample_rows(X: Table, max_row_count: int, seed: int) -> Table:
    """Select at most `max_row_count` rows at random, in their original order."""
    rng, row_count = np.random.default_rng(seed), X.shape[0]
    indices = rng.choice(row_count, min(row_count, max_row_count), replace=False)
    return take_rows(X, np.sort(indices))


def stack_rows(first: Table, second: Table) -> Table:
    """Concatenate the rows of two tables with the same container type and columns."""
    if is_sparse(first):
        return sparse.vstack([first, second], format="csr")
    if isinstance(first, np.ndarray):
        return np.concatenate([first, second])
    # narwhals' concat requires equal schemas, but the two sets of categories may differ.
    library = nw.get_native_namespace(first)
    names = [first.columns[index] for index in find_category_dtype_columns(first)]
    if is_pandas_like_dataframe(first) or is_pandas_like_series(first):
        stacked = library.concat([first, second], ignore_index=True)
        return stacked.astype(dict.fromkeys(names, "category")) if names else stacked
    dtypes = {
        each: library.Categorical for each in names if first[each].dtype != second[each].dtype
    }
    return library.concat([first.cast(dtypes), second.cast(dtypes)], how="vertical_relaxed")


def stack_columns(blocks: Sequence[NumericTable]) -> NumericTable:
    """Concatenate the columns of `blocks`. The result is sparse if any block is."""
    return sparse.hstack(blocks, format="csr") if any(map(is_sparse, blocks)) else np.hstack(blocks)


def split_pipeline(estimator: Any) -> tuple[list[Any], Any]:
    """Return the transformers of a Pipeline, including those of nested ones, and its learner."""
    if not isinstance(estimator, Pipeline):
        return [], estimator
    transformers, learner = split_pipeline(estimator[-1])
    steps = [step for _, step in estimator.steps[:-1] if step not in (None, "passthrough")]
    return steps + transformers, learner


def get_estimator_type(estimator: Any) -> str | None:
    """Return the tag ``estimator_type``, or None if the estimator has no tags."""
    return get_tags(estimator).estimator_type if hasattr(estimator, "__sklearn_tags__") else None


def get_parameters(estimator: Any) -> dict[str, Any]:
    """Return the estimator's own parameters, if it has ``get_params``."""
    return estimator.get_params(deep=False) if hasattr(estimator, "get_params") else {}


def get_nested_estimators(estimator: Any) -> list[Any]:
    """Return the estimators among the parameters, including those in lists and parameter grids."""

    def collect_estimators(value: Any) -> list[Any]:
        if isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            return [each for item in items for each in collect_estimators(item)]
        return [value] if hasattr(value, "fit") and not isinstance(value, type) else []

    return collect_estimators(get_parameters(estimator))


def get_nested_learners(estimator: Any) -> list[Any]:
    """Return the nested estimators that have ``predict``."""
    return [each for each in get_nested_estimators(estimator) if hasattr(each, "predict")]


@contextmanager
def add_error_note(note: str) -> Iterator[None]:
    """Add `note` to any exception raised inside the context."""
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def _to_object_array(labels: Any) -> np.ndarray:
    """Convert to an object array that keeps each label's type, with None for a masked label."""
    if isinstance(labels, np.ma.MaskedArray):
        labels = fill_masked(labels.astype(object))
    return np.asarray(labels, dtype=object)


def _unwrap_argument(argument: Any) -> Any:
    """Unpack the tuple ``(argument,)``, which cross-validation passes without slicing it."""
    is_wrapped = isinstance(argument, tuple) and len(argument) == 1
    return argument[0] if is_wrapped else argument


def _convert_container(table: Table, *, like: Table) -> Table:
    """Give `table` the container type of `like`, so that a model fitted to `like` accepts it."""
    if type(table) is type(like):
        return table
    if is_sparse(like):
        return type(like)(table)
    if not is_frame(like):
        return type(like)(to_dense(table)) if is_pandas_like_series(like) else to_dense(table)
    if is_frame(table):
        lists = (column.to_list() for column in nw.from_native(table).iter_columns())
        columns = [[None if frames.is_missing(x) else x for x in each] for each in lists]
    else:
        array = to_dense(table)
        columns = array.T.tolist() if array.dtype == object else list(array.T)
    return type(like)(dict(zip(like.columns, columns, strict=True)))
