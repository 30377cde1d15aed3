"""Solve on sharded arrays, and print the outputs and the sizes of transfers, as JSON.

    python program.py AXIS_TYPE CASE... [--process INDEX --port PORT]

It is a program because the number of devices is fixed when JAX starts.
"""

import argparse
import json
import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import discjax as dj

ROW_COUNT, COLUMN_COUNT, DEVICE_COUNT = 20_000, 7, 4
COLLECTIVE = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\("


def stack_bounds(result):
    return jnp.stack([result.lower_bound, result.value], axis=-1)


def solve_for_bounds(source, target, **options):
    return stack_bounds(dj.minimize_discrepancy(source, target, **options))


CASES = {
    "second moment": lambda source, target: dj.second_moment(source, jnp.exp(target[:, 0])),
    "discrepancy": dj.discrepancy,
    "minimize": solve_for_bounds,
    "floor": partial(solve_for_bounds, min_effective_fraction=0.5),
    "mixture": lambda a, b: stack_bounds(dj.fit_mixture(jnp.exp(b[:, 0]), jnp.exp(a), 2.0)),
    "draws": lambda a, b: stack_bounds(dj.fit_mixture_from_samples(a)),
    "batch": jax.vmap(solve_for_bounds),
    "batch of fits": jax.vmap(lambda a, b: dj.fit_kernel_ridge(a, b[:, 0]).predict(b)),
    "batch of kernels": jax.vmap(partial(dj.discrepancy, kernel=dj.kernels.Gaussian(3.0))),
}


def make_samples(case):
    source, target = (
        np.random.default_rng(0).normal(size=(2, ROW_COUNT, COLUMN_COUNT)).astype(np.float32)
    )
    pair = [source, 1.9 * target + 0.5]
    return [x[:800].reshape(8, 100, COLUMN_COUNT) for x in pair] if "batch" in case else pair


def count_largest_transfer(program):
    """Count the entries of the largest array that any collective returns."""
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(re.findall(COLLECTIVE, program)))
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("axis_type")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--process", type=int)
    parser.add_argument("--port")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update(
        "jax_num_cpu_devices", DEVICE_COUNT if options.port is None else DEVICE_COUNT // 2
    )
    if options.port is not None:
        address = f"127.0.0.1:{options.port}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=options.process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    mesh = jax.make_mesh((DEVICE_COUNT,), ("rows",), axis_types=(AxisType[options.axis_type],))
    by_rows = NamedSharding(mesh, PartitionSpec("rows"))

    results = {}
    for case in options.cases:
        arrays = [
            jax.make_array_from_callback(x.shape, by_rows, x.__getitem__)
            for x in make_samples(case)
        ]
        program = jax.jit(CASES[case]).lower(*arrays).compile()
        output = np.asarray(program(*arrays)).tolist()
        results[case] = {"output": output, "transfer": count_largest_transfer(program.as_text())}
    weights = (
        jax.eval_shape(dj.minimize_discrepancy, *arrays).weights
        if options.axis_type == "Explicit"
        else None
    )
    results["weights spec"] = None if weights is None else list(weights.sharding.spec)
    gather = jax.jit(jnp.sin, out_shardings=NamedSharding(mesh, PartitionSpec()))
    results["gathered"] = count_largest_transfer(gather.lower(arrays[0]).compile().as_text())
    print(json.dumps(results))


if __name__ == "__main__":
    main()
