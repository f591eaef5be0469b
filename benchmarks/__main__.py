"""Run by `scripts/benchmark`, which installs what is needed."""

import importlib
import resource

import click

from benchmarks import report

NAMES = (
    "throughput",
    "routes",
    "starts",
    "swaps",
    "scheduler",
    "faults",
    "balance",
    "gateway",
    "release",
    "peers",
    "shipping",
    "prefix",
    "feeds",
    "scale",
    "large",
    "endurance",
)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--write", is_flag=True, help="Update the figures in docs/benchmarks.md.")
def main(names: tuple[str, ...], write: bool) -> None:
    """Run these benchmarks, or all."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for name in names or NAMES:
        click.echo(f"\n{name}\n")
        figures = list(importlib.import_module(f"benchmarks.{name}").run())
        click.echo(report.table([figure.row() for figure in figures]), nl=False)
        if write:
            report.write(name, figures)


main()
