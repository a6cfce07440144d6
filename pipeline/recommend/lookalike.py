"""`lookalike`: the nodes most like a seed set.

A node's score is its mean similarity to the seeds, less its mean similarity to all the nodes of their type. That is
one dot product with the difference of two means, so two passes give the exact ranking and no index is needed.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from psembed.errors import require
from psembed.pipeline.ranges.session import Session, Sink
from psembed.pipeline.ranges.workers import Census, Need, Part, of_type
from psembed.pipeline.settings import SessionOptions
from psembed.psserver.arrays import unit_rows
from psembed.runs.graph import EMBEDDINGS, NODES
from psembed.runs.reader import RunReader

log = logging.getLogger(__name__)

SHOWN = 3  # of the unknown seeds


class _Sums(NamedTuple):
    """By the number of a type: the sum of the seeds' vectors and that of all, each followed by its count."""

    sums: np.ndarray
    unknown: int
    examples: list[str]

    def plus(self, other: "_Sums") -> "_Sums":
        return _Sums(
            self.sums + other.sums, self.unknown + other.unknown, sorted(self.examples + other.examples)[:SHOWN]
        )


class LookalikeOptions(SessionOptions):
    seeds: str = Field(title="FILE", description="The seed nodes: one id a line, or a table with `id`.")
    top: int = Field(100, ge=1, le=2**31, description="How many nodes to give.")
    type: str | None = Field(None, description="Type of the seeds, where several types have their ids.")
    among: str | None = Field(None, title="TYPE", description="Type of the nodes to give (default: that of the seeds).")
    encoding: str = Field("UTF-8", description="Encoding of the seeds' file.")


def lookalike(session: Session, run: RunReader, options: LookalikeOptions, to: Sink) -> None:
    """Its rows have `id`, `type` if there is one, and `score`, best first."""
    of = options.type
    columns = list(dict.fromkeys(run.pair))
    cosine = run.metric == "cosine"
    keys = run.keys
    width = run.dim * len(columns)

    def whole_vectors(part: Part) -> np.ndarray:
        matrix = np.hstack([part.vectors(column) for column in columns])
        return unit_rows(matrix) if cosine else matrix

    def are_seeds(part: Part) -> np.ndarray:
        return np.isin(part.indexes, part.given["seeds"]["index"])

    def add_up(part: Part) -> _Sums:
        sums = np.zeros((len(census.nodes), 2, width + 1))
        if not part.read:
            seeds = part.given["seeds"]
            unknown = (seeds if of is None else seeds.filter(pc.field("type") == of))["id"]
            return _Sums(sums, len(unknown), unknown.sort()[:SHOWN].to_pylist())
        if len(part.indexes):
            numbers = census.type_numbers(part.indexes)
            matrix = whole_vectors(part)
            seeds = are_seeds(part)
            for number in np.unique(numbers):
                shares = np.stack([seeds & (numbers == number), numbers == number]).astype(float)
                sums[number] = np.column_stack([shares @ matrix, shares.sum(axis=1)])
        return _Sums(sums, 0, [])

    with session.workers(run) as workers:
        census = Census.of(workers)
        for node_type in (of, options.among):
            run.check_type(node_type, census.nodes)
        listed = session.listed(workers, run, options.seeds, options.encoding, census.types if of is None else [of])
        need = Need((NODES, EMBEDDINGS), {"seeds": listed})
        found = workers.fold(add_up, _Sums.plus, need._replace(strangers=True))
        seed_type = _seed_type(run, census, found, of)
        of_seeds, of_all = found.sums[census.types.index(seed_type)]
        direction = (of_seeds[:-1] / of_seeds[-1] - of_all[:-1] / of_all[-1]).astype(np.float32)
        top = min(options.top, census.count(options.among or seed_type))
        to.expect(top)

        def best(part: Part) -> Iterator[pa.Table]:
            offered = of_type(part.nodes, options.among or seed_type) & ~part.nodes["retained"].to_numpy()
            if len(positions := np.flatnonzero(offered & ~(are_seeds(part) & of_type(part.nodes, seed_type)))):
                scores = whole_vectors(part)[positions] @ direction
                rows = part.nodes.select(keys).take(positions).append_column("score", [scores])
                yield rows.sort_by([("score", "descending"), ("id", "ascending")])[:top]

        schema = pa.schema({"id": census.id_type, "type": pa.string(), "score": pa.float32()})
        schema = schema if run.typed else schema.remove(1)
        to.take(workers.table(best, schema, need).highest("score", "id", top))


def _seed_type(run: RunReader, census: Census, found: _Sums, of: str | None) -> str | None:
    counts = dict(zip(census.nodes, found.sums[:, 0, -1].astype(int).tolist(), strict=True))
    types = [kind for kind, count in counts.items() if count and of in (None, kind)]
    shown = ", ".join(repr(text[:60]) for text in found.examples)
    require(types, f"{run.name} knows none of the {found.unknown:,} seeds (such as {shown}); give one id a line")
    require(len(types) == 1, f"the seeds could be of the types {', '.join(map(str, types))}; pass --type")
    note = f", and {found.unknown:,} unknown ones left out (such as {shown})" if found.unknown else ""
    log.info("seeds: %s used%s", f"{counts[types[0]]:,}", note)
    return types[0]
