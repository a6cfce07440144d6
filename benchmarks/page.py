"""Writing saved results into the page, each table between its `<!-- NAME -->` and the next `<!-- end -->`."""

import re
import sys
from pathlib import Path

from benchmarks.plot import draw
from benchmarks.sections import SECTIONS
from benchmarks.suite import load_results


def markdown(rows: list[list[str]]) -> str:
    header, *body = ("| " + " | ".join(row) + " |\n" for row in rows)
    return "".join([header, "|---" * len(rows[0]) + "|\n", *body])


def filled(text: str, folder: Path) -> str:
    for name, section in SECTIONS.items():
        results = load_results(folder / f"{name}.json")
        machines = {run["machine"] for run in results.values() if "calibration" in run}
        if len(machines) > 1:
            sys.exit(f"the times of `{name}` are from different machines, {sorted(machines)}; measure all of it again")
        for table, rows in section.tables(results).items() if results else ():
            start, end = re.search(rf"<!-- {table} -->\n(.*?)<!-- end -->", text, re.DOTALL).span(1)
            text = f"{text[:start]}\n{markdown(rows)}\n{text[end:]}"
    return text


def rewrite_page(page: Path, folder: Path) -> None:
    page.write_text(filled(page.read_text(encoding="utf-8"), folder), encoding="utf-8")
    if peers := load_results(folder / "peers.json"):
        draw(peers, page.with_name("quality-against-time.png"))
