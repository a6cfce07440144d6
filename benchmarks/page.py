"""Writing saved results into the page, each table between its `<!-- NAME -->` and the next `<!-- end -->`."""

import re
import sys
from pathlib import Path

from benchmarks import estimate, limits
from benchmarks.cells import Tables
from benchmarks.plot import draw
from benchmarks.sections import SECTIONS
from benchmarks.suite import load_results


def markdown(rows: list[list[str]]) -> str:
    header, *body = ("| " + " | ".join(row) + " |\n" for row in rows)
    return "".join([header, "|---" * len(rows[0]) + "|\n", *body])


def saved_tables(folder: Path) -> Tables:
    saved = {name: load_results(folder / f"{name}.json") for name in SECTIONS}
    tables = estimate.tables(saved["scale"], saved["slices"], saved["process"], saved["walks"])
    tables |= limits.tables(saved["scale"], saved["products"])
    for name, results in saved.items():
        machines = {run["machine"] for run in results.values() if "calibration" in run}
        if len(machines) > 1:
            sys.exit(f"the times of `{name}` are from different machines, {sorted(machines)}; rerun the whole section")
        tables |= SECTIONS[name].tables(results) if results else {}
    return tables


def filled(text: str, tables: Tables) -> str:
    for name, rows in tables.items():
        place = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, re.DOTALL)
        if not place:
            sys.exit(f"the page has no `<!-- {name} -->` with an `<!-- end -->` after it; the results are saved")
        text = f"{text[: place.start(1)]}\n{markdown(rows)}\n{text[place.end(1) :]}"
    return text


def rewrite_page(page: Path, folder: Path) -> None:
    page.write_text(filled(page.read_text(encoding="utf-8"), saved_tables(folder)), encoding="utf-8")
    if peers := load_results(folder / "peers.json"):
        draw(peers, load_results(folder / "products.json"), page.with_name("quality-against-time.png"))
