"""The command line of the benchmarks."""

from pathlib import Path

from benchmarks.commands import (
    accelerator,
    batches,
    counts,
    derivatives,
    devices,
    discrepancy,
    divergences,
    floors,
    growth,
    kernels,
    mixture,
    multi_source,
    overview,
    quality,
    reliability,
    scaling,
    wide,
)
from benchmarks.harness.arguments import build_parser
from benchmarks.problems.datasets import InputError

COMMANDS = {
    "overview": overview,
    "growth": growth,
    "discrepancy": discrepancy,
    "floors": floors,
    "derivatives": derivatives,
    "counts": counts,
    "kernels": kernels,
    "wide": wide,
    "batches": batches,
    "scaling": scaling,
    "reliability": reliability,
    "devices": devices,
    "accelerator": accelerator,
    "mixture": mixture,
    "divergences": divergences,
    "multi-source": multi_source,
    "quality": quality,
}


def main() -> None:
    """Run the command named on the command line."""
    parser = build_parser(
        "python -m benchmarks",
        COMMANDS,
        {"--output": {"type": Path, "metavar": "FILE", "help": "write the results as JSON"}},
    )
    options = parser.parse_args()
    try:
        COMMANDS[options.command].run_command(options)
    except (InputError, FileNotFoundError) as error:
        raise SystemExit(f"{parser.prog} {options.command}: {error}") from error


if __name__ == "__main__":
    main()
