"""The command line of the experiments.

An experiment is a module with ``add_arguments(parser)`` and ``run_command(options)``. The latter
returns an `ExperimentReport`, which is printed and saved here.
"""

import sys
from pathlib import Path
from typing import Any

from benchmarks.harness.arguments import build_parser, make_integer_parser
from benchmarks.problems.datasets import InputError
from scripts.experiments import gaussians, guarantee, pictures, reweighting, sources, timing

EXPERIMENTS = {
    "gaussians": gaussians,
    "sources": sources,
    "reweighting": reweighting,
    "timing": timing,
    "guarantee": guarantee,
    "pictures": pictures,
}
_COMMON_OPTIONS: dict[str, dict[str, Any]] = {
    "--output": {
        "type": Path,
        "default": Path("build", "experiments"),
        "metavar": "DIR",
        "help": "the directory for the figures and the JSON results (default: %(default)s)",
    },
    "--seed": {"type": make_integer_parser(0), "default": 0, "help": "default: 0"},
}


def main(arguments: list[str] | None = None) -> None:
    """Run the experiment named on the command line."""
    parser = build_parser("scripts/experiment", EXPERIMENTS, _COMMON_OPTIONS)
    options = parser.parse_args(arguments)
    try:
        options.output.mkdir(parents=True, exist_ok=True)  # Fail before the computation starts.
        report = EXPERIMENTS[options.command].run_command(options)
    except (InputError, OSError) as error:
        sys.exit(f"{parser.prog} {options.command}: {error}")
    report.write_outputs(options)


if __name__ == "__main__":
    main()
