"""The solvers of `minimize_discrepancy`, one family per file.

A solver is a hashable object with the `init` and `step` methods of `core.solver_loop.Solver`, which
receive a `single_source.problem.Problem`. Both are traced, and the state that `step` returns must
have the structure, shapes and dtypes of the state from `init`.

The problem is scaled, and may have masked rows: those outside ``problem.feasible_set.row_mask``.
`step` reports its bounds with `Problem.make_bounds`, from:

- ``weights``, of shape (m,), which `FeasibleSet.restore_feasibility` makes feasible.
- ``value``: ``problem.compute_value(weights)``, or an upper bound on it.
- ``witness``: a symmetric (d, d) array of nuclear norm at most 1, not a `Witness`.
- ``scores``: ``problem.operator.apply_adjoint(witness)``.

The certificate is recomputed from the best weights and witness. A solver converges only if both
approach an optimum: good weights alone leave the gap open. It may also define:

- ``on_stall``: the advice in the warning of a ``STALLED`` solve.
- ``allows_padding = False``: an eager call then appends no rows of weight 0.
- ``is_limited_by_rounding(result)``: whether to repeat a stalled float32 solve in float64.
- ``estimates_value(column_count)``: whether its values are estimates, to be verified first.
"""
