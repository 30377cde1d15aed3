"""Column names and row labels of data frames and series, and their conversion to NumPy.

narwhals is imported on first use, so that programs which pass only arrays never load it.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

_MAX_LISTED_COUNT = 5


@jax.tree_util.register_static
@dataclass(frozen=True)
class ColumnNames:
    """The columns that a result was computed from, as a pytree without leaves."""

    names: tuple[Any, ...] = ()

    @classmethod
    def from_table(cls, table: Any) -> "ColumnNames":
        """Record a data frame's column names with their own types. Other tables have none."""
        return cls(tuple(get_column_names(table)))


def convert_frame(name: str, value: Any) -> Any:
    """Convert a frame or series that NumPy could misread, or name a column that is not numeric."""
    if not hasattr(value, "to_numpy"):
        return value
    dtypes = set(np.ravel(getattr(value, "dtypes", "unknown")))
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return value
    import narwhals as nw

    frame = nw.from_native(value, eager_only=True, allow_series=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame | nw.Series):
        return value
    for column in frame.iter_columns() if isinstance(frame, nw.DataFrame) else [frame]:
        dtype = column.dtype
        if dtype.is_temporal() or (
            not dtype.is_numeric() and has_strings_or_times(column.to_numpy())
        ):
            subject = "it" if column is frame else f"its column {column.name!r}"
            raise TypeError(f"{name} must hold real numbers, but {subject} has the dtype {dtype}")
    return frame.to_numpy()


def has_strings_or_times(array: np.ndarray) -> bool:
    """Whether any entry is a string or a time, which NumPy would convert to a number."""
    return any(isinstance(x, str | bytes | np.datetime64 | np.timedelta64) for x in array.flat)


def get_column_names(table: Any) -> list[Any]:
    """Get a data frame's column names, or an empty list for any other input."""
    return list(getattr(table, "columns", [])) if hasattr(table, "to_numpy") else []


def check_same_columns(names: dict[str, list[Any]]) -> None:
    """Raise `ValueError` if data frames' columns differ, since they are read by position."""
    if len({tuple(columns) for columns in names.values() if columns}) > 1:
        raise ValueError(
            f"{' and '.join(names)} must have the same columns in the same order: {names}"
        )


def select_columns(name: str, table: Any, expected: ColumnNames) -> Any:
    """Reorder the columns of `table` as in `expected`, if both have names."""
    actual = get_column_names(table)
    if not actual or not expected.names or tuple(actual) == expected.names:
        return table
    import narwhals as nw

    indices = find_column_indices(name, actual, expected.names)
    return nw.from_native(table, eager_only=True)[:, indices].to_native()


def find_column_indices(name: str, actual: list[Any], expected: tuple[Any, ...]) -> list[int]:
    """Find the index in `actual` of each `expected` name. Raise `ValueError` if they differ."""
    if set(actual) != set(expected):
        difference = describe_difference(actual, expected)
        raise ValueError(f"{name} has other columns than expected: {difference}")
    return [actual.index(column) for column in expected]


def describe_difference(actual: Collection[Any], expected: Collection[Any]) -> str:
    """List the first few missing and unexpected labels, for an error message."""
    missing, unexpected = (
        sorted(set(first) - set(second), key=str)[:_MAX_LISTED_COUNT]
        for first, second in [(expected, actual), (actual, expected)]
    )
    return f"it lacks {missing} and adds {unexpected}"


def is_positional(labels: Collection[Any], other: Collection[Any]) -> bool:
    """Whether `labels` pair with `other` by position.

    pandas gives the labels 0, 1, 2, ... to any array, so they conflict only with a reordering of
    themselves.
    """
    is_default = all(isinstance(x, int | np.integer) and x == i for i, x in enumerate(labels))
    return is_default and set(labels) != set(other)


def get_index(value: Any) -> Any:
    """Get the row labels of a pandas frame or series, or None."""
    index = getattr(value, "index", None)
    return index if hasattr(index, "equals") else None


def check_same_rows(*, allow_other_labels: Any = False, **values: Any) -> None:
    """Raise `ValueError` if arguments that are paired by position have conflicting row labels.

    With `allow_other_labels`, any labels conflict only with a reordering of themselves.
    """
    indexes = [(name, x) for name, value in values.items() if (x := get_index(value)) is not None]
    for position, (first_name, first) in enumerate(indexes):
        for name, index in indexes[position + 1 :]:
            if len(index) != len(first) or index.equals(first):
                continue
            if is_positional(first, index) or is_positional(index, first):
                continue
            if not allow_other_labels or set(first) == set(index):
                raise ValueError(
                    f"{first_name} and {name} have different indexes, which start with "
                    f"{first[:_MAX_LISTED_COUNT].tolist()} and "
                    f"{index[:_MAX_LISTED_COUNT].tolist()}. Reindex {name}, or pass "
                    f"{name}.to_numpy() to pair the rows by position"
                )


def get_labels(value: Any) -> tuple[Any, ...]:
    """Get the column names of a frame or the index of a series, or an empty tuple."""
    index = get_index(value)
    return tuple(get_column_names(value) or ([] if index is None else index))


def is_missing(entry: Any) -> bool:
    """Whether `entry` is None, NaN, NaT or pandas' NA."""
    is_unequal = entry != entry  # True for NaN and NaT, and NA for NA
    return entry is None or not isinstance(is_unequal, bool | np.bool_) or bool(is_unequal)
