"""The discrepancy problem as a semidefinite program, solved by SCS, CVXOPT, DSDP and Clarabel.

For m source rows x_i of dimension d, and the target's second moment M0:

Primal:  minimize t  subject to  -tI <= M0 - sum_i z_i x_i x_i' <= tI,  z >= 0,  sum(z) = 1.
Dual:    maximize <U, M0> - s  subject to  x_i'U x_i <= s,  Y >= 0,  U + Y >= 0,  tr(U + 2Y) <= 1.

The weights z are the multipliers of the dual's m inequalities. Each solver starts from the raw
samples, so its time includes building the program.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from benchmarks.problems.datasets import Array

if TYPE_CHECKING:
    import cvxopt

    from benchmarks.peers.comparison import Trial

type CvxoptMatrix = cvxopt.matrix | cvxopt.spmatrix

_MAX_SPARSE_DENSITY = 0.3
# The tolerances are unattainable, so that the trial decides when CVXOPT stops.
_CVXOPT_TOLERANCES = {"abstol": 1e-15, "reltol": 1e-15, "feastol": 1e-15, "maxiters": 200}


def solve_scs(source: Array, target: Array, trial: Trial) -> None:
    """Solve with SCS, tightening the tolerance by half decades from a warm start.

    O'Donoghue, Chu, Parikh and Boyd, "Conic Optimization via Operator Splitting and Homogeneous
    Self-Dual Embedding" (2016). The linear solver and the acceleration are the defaults.
    """
    import scs

    row_count, column_count = source.shape
    form = build_standard_form(pack_problem(source, target, off_diagonal_scale=math.sqrt(2)))
    solver = scs.SCS(
        {"A": form.a, "b": form.b, "c": form.c},
        {"z": form.equality_count, "l": row_count, "s": [column_count, column_count]},
        max_iters=10**8,
        verbose=False,
    )
    for exponent in range(3, 27):
        tolerance = 10 ** (-exponent / 2)
        solver.update(eps_abs=tolerance, eps_rel=tolerance)
        weights = solver.solve(warm_start=True)["x"][1 : row_count + 1]
        trial.submit_solution(weights, f"tolerance {tolerance:.0e}")


def solve_cvxopt(source: Array, target: Array, trial: Trial) -> None:
    """Solve once with CVXOPT's interior-point method and Cholesky factorization.

    Every iterate is submitted, which is at least as fast as any choice of tolerance.
    """
    import cvxopt
    from cvxopt import misc, solvers

    form = build_inequality_form(source, target)
    column_count = source.shape[1]
    g = cvxopt.matrix([form.gl, *form.gs])
    h = cvxopt.matrix([form.hl, *(block[:] for block in form.hs)])
    dims = {"l": len(form.hl), "q": [], "s": [column_count, column_count]}
    factorize = misc.kkt_chol(g, dims, cvxopt.matrix(0.0, (0, len(form.c))))

    def submit_and_factorize(scaling: dict) -> Callable:
        # conelp has no callback, but it calls this once per step with the iterate in its frame.
        state = sys._getframe(1).f_locals
        if "iters" in state:
            weights = form.extract_weights(state["x"] / state["tau"], state["z"])
            trial.submit_solution(weights, f"{form.name}, {state['iters']} steps")
        return factorize(scaling)

    options = _CVXOPT_TOLERANCES | {"show_progress": False, "refinement": 1}
    # At these tolerances, rounding errors eventually make the factorization fail.
    with suppress(ArithmeticError, ValueError):
        solvers.conelp(form.c, g, h, dims, kktsolver=submit_and_factorize, options=options)


def solve_dsdp(source: Array, target: Array, trial: Trial) -> None:
    """Solve with CVXOPT's build of DSDP, at the loosest tolerance that meets each target.

    Benson and Ye, "Algorithm 875: DSDP5, Software for Semidefinite Programming" (2008).
    """
    from cvxopt import dsdp

    def solve_to_tolerance(tolerance: float) -> Array:
        form = build_inequality_form(source, target)
        options = {"DSDP_GapTolerance": tolerance, "DSDP_Monitor": 0}
        solution = dsdp.sdp(form.c, form.gl, form.hl, form.gs, form.hs, options=options)
        _, x, _, multipliers, _ = solution
        return form.extract_weights(x, multipliers)

    trial.search_tolerance(solve_to_tolerance)


def solve_clarabel(source: Array, target: Array, trial: Trial) -> None:
    """Solve with Clarabel, at the loosest tolerance that meets each target.

    Goulart and Chen, "Clarabel: An interior-point solver for conic programs with quadratic
    objectives" (2024).
    """
    import clarabel

    def record_step(_: object) -> bool:
        trial.record_step()
        return False  # True would stop the solver.

    def solve_to_tolerance(tolerance: float) -> Array:
        row_count, column_count = source.shape
        form = build_standard_form(
            pack_problem(source, target, by_row=True, off_diagonal_scale=math.sqrt(2))
        )
        cones = [clarabel.ZeroConeT(form.equality_count), clarabel.NonnegativeConeT(row_count)]
        cones += [clarabel.PSDTriangleConeT(column_count)] * 2
        settings = clarabel.DefaultSettings()
        settings.verbose = False
        settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = tolerance
        settings.tol_ktratio = max(settings.tol_ktratio, tolerance)
        quadratic = sparse.csc_matrix((len(form.c), len(form.c)))
        solver = clarabel.DefaultSolver(quadratic, form.c, form.a, form.b, cones, settings)
        solver.set_termination_callback(record_step)
        return np.array(solver.solve().x[1 : row_count + 1])

    trial.search_tolerance(solve_to_tolerance)


@dataclass(frozen=True)
class PackedProblem:
    """The data matrices as vectors of their lower triangles, scaled to an initial value of 1."""

    row_indices: np.ndarray
    column_indices: np.ndarray
    outer_products: Array | sparse.csr_matrix  # (m, d(d+1)/2): row i is x_i x_i'
    target: Array
    identity: Array

    @property
    def column_count(self) -> int:
        """The dimension d of the samples."""
        return int(self.row_indices.max()) + 1

    def to_dense_outer_products(self) -> Array:
        """Return `outer_products` as a NumPy array."""
        products = self.outer_products
        return products if isinstance(products, np.ndarray) else products.toarray()


@dataclass(frozen=True)
class StandardForm:
    """Minimize c'x subject to b - Ax in {0}^equality_count x R+^m x PSD(d) x PSD(d)."""

    a: sparse.csc_matrix
    b: Array
    c: Array
    equality_count: int


@dataclass(frozen=True)
class InequalityForm:
    """Minimize c'x subject to gl x <= hl, and gs[k] x <= hs[k] as d x d matrices."""

    name: str
    c: cvxopt.matrix
    gl: CvxoptMatrix
    hl: cvxopt.matrix
    gs: list[CvxoptMatrix]
    hs: list[cvxopt.matrix]

    def extract_weights(self, x: cvxopt.matrix, multipliers: cvxopt.matrix) -> Array:
        """Extract the weights from a solution and the multipliers of its linear inequalities."""
        if self.name == "dual":
            return np.array(multipliers).ravel()[: len(self.hl) - 1]
        z = np.array(x).ravel()[1:]
        return np.append(z, 1 - z.sum())


def count_dual_variables(column_count: int) -> int:
    """Count the variables of the dual: s, and the triangles of U and Y."""
    return 1 + column_count * (column_count + 1)


def pack_problem(
    source: Array, target: Array, *, by_row: bool = False, off_diagonal_scale: float = 1
) -> PackedProblem:
    """Pack each triangle by column or `by_row`, with its off-diagonal entries scaled."""
    moment = target.T @ target / len(target)
    scale = np.abs(np.linalg.eigvalsh(moment - source.T @ source / len(source))).max() or 1.0
    column_count = source.shape[1]
    row_indices, column_indices = (
        np.tril_indices(column_count) if by_row else np.triu_indices(column_count)[::-1]
    )
    factor = np.where(row_indices == column_indices, 1, off_diagonal_scale) / scale
    if np.count_nonzero(source) < _MAX_SPARSE_DENSITY * source.size:
        x = sparse.csc_matrix(source)
        outer_products = (
            x[:, row_indices].multiply(x[:, column_indices]) @ sparse.diags(factor)
        ).tocsr()
    else:
        outer_products = source[:, row_indices]
        outer_products *= source[:, column_indices]
        outer_products *= factor
    return PackedProblem(
        row_indices,
        column_indices,
        outer_products,
        moment[row_indices, column_indices] * factor,
        1.0 * (row_indices == column_indices),
    )


def build_standard_form(packed: PackedProblem) -> StandardForm:
    """Build the primal in x = (t, z, M). M is a variable so that the data enter A only once."""
    row_count, triangle_size = packed.outer_products.shape
    eye, identity = sparse.identity(triangle_size), sparse.csc_matrix(packed.identity[:, None])
    a = sparse.bmat(
        [
            [None, np.ones((1, row_count)), None],
            [None, sparse.csr_matrix(packed.outer_products).T, eye],
            [None, -sparse.identity(row_count), None],
            [-identity, None, eye],
            [-identity, None, -eye],
        ],
        format="csc",
    )
    b = np.concatenate([[1], packed.target, np.zeros(row_count + 2 * triangle_size)])
    return StandardForm(
        a, b, np.eye(1, 1 + row_count + triangle_size)[0], equality_count=1 + triangle_size
    )


def build_inequality_form(source: Array, target: Array) -> InequalityForm:
    """Build the primal (m variables) or the dual (about d^2 variables), whichever is smaller.

    CVXOPT and DSDP both factorize a dense matrix with one row per variable.
    """
    row_count, column_count = source.shape
    if count_dual_variables(column_count) < row_count:
        return _build_dual_form(pack_problem(source, target, off_diagonal_scale=2))
    return _build_primal_form(pack_problem(source, target))


def _build_primal_form(packed: PackedProblem) -> InequalityForm:
    """Build the primal in (t, z_1, ..., z_{m-1}). DSDP has no equalities, so z_m is eliminated."""
    import cvxopt

    outer_products = sparse.csr_matrix(packed.outer_products)
    free_count = outer_products.shape[0] - 1
    last_product = outer_products[-1]
    differences = (
        outer_products[:-1] - sparse.csr_matrix(np.ones((free_count, 1))) @ last_product
    ).T
    residual = packed.target - last_product.toarray().ravel()
    identity = sparse.csc_matrix(packed.identity[:, None])
    gl = sparse.bmat(
        [
            [np.zeros((free_count, 1)), -sparse.identity(free_count)],
            [None, np.ones((1, free_count))],
        ]
    )
    unpack, shape = _build_unpacking_matrix(packed), (packed.column_count, packed.column_count)
    return InequalityForm(
        "primal",
        c=cvxopt.matrix(np.eye(1, free_count + 1)[0]),
        gl=_to_cvxopt_matrix(gl),
        hl=cvxopt.matrix(np.eye(1, free_count + 1, free_count)[0]),
        gs=[
            _to_cvxopt_matrix(unpack @ sparse.hstack([-identity, sign * differences]))
            for sign in (1, -1)
        ],
        hs=[cvxopt.matrix(unpack @ (sign * residual), shape) for sign in (1, -1)],
    )


def _build_dual_form(packed: PackedProblem) -> InequalityForm:
    """Build the dual in (s, U, Y)."""
    import cvxopt

    row_count, triangle_size = packed.outer_products.shape
    gl = np.zeros((row_count + 1, 1 + 2 * triangle_size), order="F")
    gl[:row_count, 0] = -1
    gl[:row_count, 1 : 1 + triangle_size] = packed.to_dense_outer_products()
    gl[row_count, 1:] = np.concatenate([packed.identity, 2 * packed.identity])
    unpack = _build_unpacking_matrix(packed)
    u, y = (
        unpack @ sparse.eye(triangle_size, 1 + 2 * triangle_size, k) for k in (1, 1 + triangle_size)
    )
    return InequalityForm(
        "dual",
        c=cvxopt.matrix(np.concatenate([[1], -packed.target, np.zeros(triangle_size)])),
        gl=cvxopt.matrix(gl),
        hl=cvxopt.matrix(np.eye(1, row_count + 1, row_count)[0]),
        gs=[_to_cvxopt_matrix(-y), _to_cvxopt_matrix(-u - y)],
        hs=[cvxopt.matrix(0.0, (packed.column_count, packed.column_count))] * 2,
    )


def _build_unpacking_matrix(packed: PackedProblem) -> sparse.csr_matrix:
    """Build the map from a packed triangle to the lower half of a column-major d x d matrix."""
    triangle_size = len(packed.row_indices)
    flat_indices = packed.row_indices + packed.column_count * packed.column_indices
    return sparse.csr_matrix(
        (np.ones(triangle_size), (flat_indices, np.arange(triangle_size))),
        (packed.column_count**2, triangle_size),
    )


def _to_cvxopt_matrix(matrix: sparse.spmatrix) -> CvxoptMatrix:
    """Convert to a dense or sparse CVXOPT matrix, according to the density."""
    import cvxopt

    if matrix.nnz > _MAX_SPARSE_DENSITY * np.prod(matrix.shape):
        return cvxopt.matrix(matrix.toarray(order="F"))
    entries = matrix.tocsc().tocoo()
    indices = (cvxopt.matrix(index.astype(np.int64)) for index in (entries.row, entries.col))
    return cvxopt.spmatrix(cvxopt.matrix(entries.data), *indices, matrix.shape)
