"""Measure psembed against its peers and its baselines, and rewrite the tables and the plot of docs/performance.md."""

import shutil
import sys
from pathlib import Path

import click

from benchmarks.page import rewrite_page
from benchmarks.sections import SECTIONS
from benchmarks.suite import ROOT, Suite

FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


@click.command(help=f"{__doc__}\n\nSECTIONS are any of {', '.join(SECTIONS)}; by default, all.")
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)), metavar="[SECTIONS]...")
@click.option("--data", type=FOLDER, default=ROOT.parent / "shared/data", help="Folder of the public graphs.")
@click.option("--work", type=FOLDER, default=Path(sys.prefix, "benchmarks"), help="Folder for large files.")
@click.option("--only", default="", metavar="REGEX", help="Measure only the cases whose names match.")
@click.option("--missing", is_flag=True, help="Measure only the cases that have no saved result.")
@click.option("--rewrite", is_flag=True, help="Measure nothing, and write the page from the saved results.")
@click.option("--quick", is_flag=True, help="Try everything on tiny graphs, and write only under --work.")
def main(sections: list[str], data: Path, work: Path, only: str, missing: bool, rewrite: bool, quick: bool) -> None:
    results, page = ROOT / "benchmarks/results", ROOT / "docs/performance.md"
    work = work / "quick" if quick else work
    work.mkdir(parents=True, exist_ok=True)
    if quick:
        results, page = work / "results", Path(shutil.copy(page, work))
    for name in [] if rewrite else sections or SECTIONS:
        SECTIONS[name].measure(Suite(data, work, results / f"{name}.json", quick, only, missing))
    rewrite_page(page, results)
    click.echo(f"wrote {page}", err=True)


if __name__ == "__main__":
    main()
