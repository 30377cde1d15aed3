"""Plots of weights, certificates and mixtures. They require ``pip install "discjax[plot]"``.

Each function draws on the Axes ``ax``, or on a new figure if there is none, and returns the Axes.
None runs a solver.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch

from discjax.core.frames import check_same_columns, check_same_rows, get_column_names
from discjax.core.validation import ArrayLike, check_table_shape, to_real_array, validate_shape
from discjax.multi_source.combining import DEFAULT_ETA, combine
from discjax.multi_source.inputs import align_labels
from discjax.multi_source.renyi import renyi_divergence
from discjax.single_source.data import Moments
from discjax.single_source.moments import moment_difference
from discjax.single_source.problem import DiscrepancyResult

__all__ = ["convergence", "divergence", "regions", "spectrum", "tradeoff", "weights"]

_PIXEL_COUNT = 200  # along each side of the image that `regions` draws
_GRAY = "0.55"


def weights(
    source: ArrayLike,
    target: ArrayLike,
    weights: ArrayLike,
    *,
    columns: tuple[int, int] = (0, 1),
    ax: Axes | None = None,
) -> Axes:
    """Draw both samples, each source point with an area in proportion to its weight.

    Data of one column get histograms instead: the target, and the source before and after
    reweighting.

    Parameters
    ----------
    source, target : arrays, shapes (m, d) and (n, d)
    weights : array, shape (m,)
        Normalized here.
    columns : two integers
        The columns to draw.
    """
    check_same_columns({"source": get_column_names(source), "target": get_column_names(target)})
    check_same_rows(source=source, weights=weights)
    source, target = _validate_table("source", source), _validate_table("target", target)
    column_count = source.shape[1]
    if target.shape[1] != column_count:
        raise ValueError(f"source has {column_count} columns, but target has {target.shape[1]}")
    weights = _validate_weights("weights", weights, len(source))
    if column_count == 1:
        return _draw_histograms(source[:, 0], target[:, 0], weights, _get_or_create_axes(ax))
    if len(columns) != 2 or not all(i in range(-column_count, column_count) for i in columns):
        raise ValueError(f"columns must be two indices below {column_count}, not {columns!r}")
    (x, y), (target_x, target_y) = source.T[list(columns)], target.T[list(columns)]
    ax = _get_or_create_axes(ax)
    ax.scatter(x, y, s=4, color=_GRAY, linewidths=0, label="Source")
    ax.scatter(target_x, target_y, s=8, color="C1", alpha=0.7, linewidths=0, label="Target")
    area = weights * min(8000, 300 / weights.max())  # a fixed total, at most 300 each
    ax.scatter(x, y, s=area, color="C0", alpha=0.6, linewidths=0, label="Weighted source")
    ax.set(xlabel=f"Column {columns[0]}", ylabel=f"Column {columns[1]}")
    handles: list[Any] = ax.legend().legend_handles
    for handle, size in zip(handles[-3:], (12, 20, 50), strict=True):
        handle.set_sizes([size])
    return ax


def spectrum(
    source: ArrayLike,
    target: ArrayLike | Moments,
    weights: ArrayLike,
    *,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the eigenvalues of M(z) before and after reweighting. The discrepancy is its norm.

    Parameters
    ----------
    source, target, source_weights, target_weights
        As for `discjax.minimize_discrepancy`. For a kernel, pass its `discjax.kernels.features`.
    weights : array, shape (m,)
        Normalized here.
    """
    check_same_rows(source=source, source_weights=source_weights, weights=weights)
    row_count = len(_validate_table("source", source))
    source_weights = np.ones(row_count) if source_weights is None else source_weights
    weightings = (
        _validate_weights("source_weights", source_weights, row_count),
        _validate_weights("weights", weights, row_count),
    )
    compute_matrix = partial(moment_difference, source, target, target_weights=target_weights)
    matrices = np.array([compute_matrix(z) for z in weightings], float)
    if not np.isfinite(matrices).all():
        raise ValueError(
            "M(z) is not finite: source, target or target_weights holds NaN or infinity, or "
            "target_weights is negative or all zero"
        )
    before, after = np.linalg.eigvalsh(matrices)[:, ::-1]
    indices, discrepancy = np.arange(1, len(after) + 1), np.abs(after).max()
    ax = _get_or_create_axes(ax)
    ax.plot(indices, before, "o-", color=_GRAY, ms=4, label=f"Before: {np.abs(before).max():.3g}")
    ax.plot(indices, after, "o-", color="C0", ms=4, label=f"After: {discrepancy:.3g}")
    ax.axhspan(-discrepancy, discrepancy, color="C0", alpha=0.12, linewidth=0)
    ax.locator_params(axis="x", integer=True)
    ax.legend(title="Discrepancy")
    ax.set(xlabel="Eigenvalue, largest first", ylabel="Eigenvalue of M(z)")
    return ax


def convergence(result: DiscrepancyResult, *, ax: Axes | None = None) -> Axes:
    """Draw the value and the lower bound at each step. The optimum lies between them.

    Parameters
    ----------
    result : DiscrepancyResult
        Of one solve, with a ``history`` such as 100.
    """
    history = np.asarray(result.history, float)
    if history.ndim != 2:
        raise ValueError("result is a batch: index it with jax.tree.map(lambda x: x[i], result)")
    step, value, lower_bound = history[:, np.isfinite(history[0])]
    if len(step) == 0:
        raise ValueError("result has no history: solve with history=100, or another length")
    ax = _get_or_create_axes(ax)
    ax.plot(step, value, ".-", color="C0", label="Value")
    ax.plot(step, lower_bound, ".-", color="C1", label="Lower bound")
    ax.fill_between(step, lower_bound, value, color=_GRAY, alpha=0.15, linewidth=0)
    ax.locator_params(axis="x", integer=True)
    ax.legend()
    ax.set(xlabel="Step", ylabel="Discrepancy")
    return ax


def tradeoff(
    results: DiscrepancyResult | Sequence[DiscrepancyResult], *, ax: Axes | None = None
) -> Axes:
    """Draw the discrepancy against the effective sample size, for each weight constraint.

    Parameters
    ----------
    results : list of DiscrepancyResult, or one batched by `jax.vmap`
        Solves of one problem under different constraints.
    """
    results = [results] if isinstance(results, DiscrepancyResult) else list(results)
    if not results:
        raise ValueError("results is empty")
    fields = [(result.effective_size, result.value, result.initial_value) for result in results]
    points = np.hstack([np.reshape(row, (3, -1)) for row in fields])
    effective_size, value, initial_value = points[:, np.argsort(points[0])]
    ax = _get_or_create_axes(ax)
    ax.plot(effective_size, value, "o-", color="C0", ms=4, label="Reweighted")
    ax.axhline(initial_value[0], color=_GRAY, linestyle="--", label="Before")
    ax.update_datalim([(0, 0)])
    ax.autoscale_view()
    ax.legend()
    ax.set(xlabel="Effective sample size", ylabel="Discrepancy")
    return ax


def divergence(
    target: ArrayLike,
    sources: ArrayLike,
    alpha: float,
    *,
    base: float | None = None,
    log_space: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw ``D_alpha(P || w Q_0 + (1 - w) Q_1)`` against the mixture weight w.

    Parameters
    ----------
    target, sources, alpha, log_space
        As for `discjax.fit_mixture`, with two sources: shapes (n,) and (n, 2).
    base : number, optional
        2 for bits; nats by default.
    ax : Axes, optional
        Call again with it to add another order.
    """
    target, sources = align_labels(
        {"target": (target, "n"), "sources": (sources, "nk")}, support="n", log_space=log_space
    )
    sources = _validate_table("sources", sources)
    if sources.shape[1] != 2:
        raise ValueError(f"sources must have 2 columns, but its shape is {sources.shape}")
    target = validate_shape("target", target, (len(sources),), np.dtype(float))
    mixture_weights = np.linspace(0, 1, 101)
    with np.errstate(divide="ignore", invalid="ignore"):  # 0 is valid, and NaN is reported below
        log_p, log_q = (target, sources) if log_space else (np.log(target), np.log(sources))
        first, second = (log_q - np.logaddexp.reduce(log_q, axis=0)).T
        mixtures = (np.logaddexp(np.log(w) + first, np.log1p(-w) + second) for w in mixture_weights)
        values = [renyi_divergence(log_p, q, alpha, base=base, log_space=True) for q in mixtures]
    if np.isnan(np.asarray(values)).any():
        raise ValueError(
            "target and each source must be finite, non-negative and not all zero, alpha at "
            "least 0 and base above 1; for logarithms, pass log_space=True"
        )
    ax = _get_or_create_axes(ax)
    ax.plot(mixture_weights, values, label=f"Order {alpha:g}")
    ax.legend()
    unit = "nats" if base is None else "bits" if base == 2 else f"base {base:g}"
    ax.set(xlabel="Weight of source 0", ylabel=f"Rényi divergence ({unit})")
    return ax


def regions(
    log_sources: Callable[[ArrayLike], ArrayLike],
    weights: ArrayLike,
    *,
    xlim: tuple[float, float],
    ylim: tuple[float, float],
    eta: float = DEFAULT_ETA,
    ax: Axes | None = None,
) -> Axes:
    """Color the plane by each source's weight in the distribution-weighted rule.

    Parameters
    ----------
    log_sources : function
        From points, shape (n, 2), to ``log Q_i``, shape (n, k): a classifier's ``log_sources``.
    weights, eta
        As for `discjax.combine`.
    xlim, ylim : pairs of numbers
        The part of the plane to draw.
    """
    if not callable(log_sources):
        raise TypeError("log_sources must be a function of points, as classifier.log_sources is")
    centers = (np.linspace(*limits, 2 * _PIXEL_COUNT + 1)[1::2] for limits in (xlim, ylim))
    points = np.stack(np.meshgrid(*centers), axis=-1).reshape(-1, 2)
    log_densities = _validate_table("log_sources(points)", log_sources(points))
    source_count = log_densities.shape[1]
    colors = 0.55 * np.array([to_rgb(f"C{index}") for index in range(source_count)]) + 0.45
    predictions = np.broadcast_to(colors, (len(log_densities), source_count, 3))  # RGB per source
    weights = _validate_weights("weights", weights, source_count)
    image = np.asarray(combine(predictions, log_densities, weights, eta=eta))
    if np.isnan(image).any():
        raise ValueError("log_sources returned NaN or +inf, or eta is negative")
    ax, image = _get_or_create_axes(ax), image.reshape(_PIXEL_COUNT, _PIXEL_COUNT, 3).clip(0, 1)
    ax.imshow(image, origin="lower", extent=(*xlim, *ylim), aspect="auto")
    ax.legend(handles=[Patch(color=rgb, label=f"Source {i}") for i, rgb in enumerate(colors)])
    ax.set(xlabel="Column 0", ylabel="Column 1")
    return ax


def _get_or_create_axes(ax: Axes | None) -> Axes:
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def _validate_table(name: str, value: ArrayLike) -> ArrayLike:
    table = np.asarray(to_real_array(name, value), float)
    check_table_shape(name, table)  # type: ignore[arg-type]
    return table


def _validate_weights(name: str, weights: ArrayLike, size: int) -> np.ndarray:
    """Check that `weights` are valid, and normalize them on the host, in float64."""
    array = validate_shape(name, np.asarray(to_real_array(name, weights)), (size,), np.dtype(float))
    if not (array.min() >= 0 and 0 < array.sum() < np.inf):
        raise ValueError(f"{name} must be finite, non-negative and not all zero")
    return np.asarray(array / array.sum())


def _draw_histograms(source: np.ndarray, target: np.ndarray, weights: np.ndarray, ax: Axes) -> Axes:
    pooled = np.concatenate([source, target])
    bins = np.histogram_bin_edges(pooled[np.isfinite(pooled)], 30).tolist()
    ax.hist(source, bins, density=True, histtype="step", color=_GRAY, label="Source")
    ax.hist(target, bins, density=True, color="C1", alpha=0.5, label="Target")
    ax.hist(source, bins, weights=weights, density=True, histtype="step", label="Weighted source")
    ax.legend()
    ax.set(xlabel="Column 0", ylabel="Density")
    return ax
