"""Command-line options and argument types that several commands share."""

import argparse
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any


def build_parser(
    program: str, commands: Mapping[str, ModuleType], common_options: Mapping[str, dict[str, Any]]
) -> argparse.ArgumentParser:
    """Build a parser with one subcommand per module, whose name is stored as ``command``.

    Each module defines ``add_arguments(parser)``, and the first line of its docstring is its help.
    `common_options` maps each flag that every command takes to its ``add_argument`` keywords.
    """
    parser = argparse.ArgumentParser(prog=program)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in commands.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        for flag, keywords in common_options.items():
            subparser.add_argument(flag, **keywords)
        module.add_arguments(subparser)
    return parser


def add_subset_option(parser: argparse.ArgumentParser, flag: str, choices: Collection[str]) -> None:
    """Add an option that selects one or more of `choices`, and defaults to all of them."""
    parser.add_argument(
        flag, nargs="+", choices=choices, default=list(choices), help="default: all"
    )


def add_seconds_option(parser: argparse.ArgumentParser, flag: str, default: float) -> None:
    """Add ``--time-limit``, which applies to each solve, or ``--budget``, for the whole run."""
    scope = {"--time-limit": "time per solve", "--budget": "total time"}[flag]
    parser.add_argument(
        flag, type=float, default=default, metavar="SECONDS", help=f"{scope}; default: {default:g}"
    )


def add_data_option(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    """Add ``--data``, the directory of data sets."""
    suffix = "" if required else "; without it, only generated problems run"
    parser.add_argument(
        "--data", type=Path, required=required, metavar="DIR", help=f"data set directory{suffix}"
    )


def add_floors_option(parser: argparse.ArgumentParser, default: list[float]) -> None:
    """Add ``--floors``, the values of `min_effective_fraction` to solve with."""
    parser.add_argument(
        "--floors",
        nargs="+",
        type=float,
        default=default,
        help="values of min_effective_fraction, or 0 for no constraint; default: %(default)s",
    )


def add_shapes_option(
    parser: argparse.ArgumentParser, default: Collection[tuple[int, int]]
) -> None:
    """Add ``--shapes``, a list of matrix shapes."""
    listing = " ".join("{}x{}".format(*shape) for shape in default)
    parser.add_argument(
        "--shapes", type=parse_shape, nargs="+", default=default, help=f"default: {listing}"
    )


def add_adapt_option(parser: argparse.ArgumentParser) -> None:
    """Add ``--adapt-python``, the interpreter that runs the peers from the `adapt` package."""
    parser.add_argument(
        "--adapt-python",
        type=_resolve_interpreter,
        metavar="PYTHON",
        help="an interpreter that has the adapt package; enables its methods as peers",
    )


def parse_shape(text: str) -> tuple[int, int]:
    """Parse a shape such as "1e5x50"."""
    row_count, column_count = (int(float(size)) for size in text.split("x"))
    if min(row_count, column_count) < 1:
        raise argparse.ArgumentTypeError(f"both dimensions must be at least 1, got {text}")
    return row_count, column_count


def parse_order(text: str) -> float:
    """Parse a Rényi order in (0, inf]."""
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"the order must be positive, got {text}")
    return float(text)


def make_integer_parser(minimum: int) -> Callable[[str], int]:
    """Return an argument type for integers of at least `minimum`."""

    def parse_integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, got {text}")
        return int(text)

    return parse_integer


def _resolve_interpreter(text: str) -> str:
    """Make an existing path absolute, because workers start in the checkout's directory."""
    return str(Path(text).absolute()) if Path(text).exists() else text
