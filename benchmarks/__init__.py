"""Benchmarks for discjax. Run ``python -m benchmarks --help`` from the checkout.

- `commands` has one module per command.
- `harness` has worker processes, timers, command-line options and output.
- `problems` has data sets, problem generators and the verifiers.
- `peers` has the other solvers that discjax is compared with.

Importing the command line requires only NumPy and SciPy. JAX, discjax, scikit-learn and each peer
are imported by the function that uses them, so a worker can run where the others are not installed.
"""
