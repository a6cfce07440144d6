"""A run's nodes and vectors, and the sample of them that has labels."""

import logging
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.errors import require
from psembed.spark_jobs.graph.numbering import key_hash, node_key

log = logging.getLogger(__name__)

MAX_SAMPLE = 50_000  # labelled nodes, or test edges
MAX_SAMPLE_FLOATS = 256 * MAX_SAMPLE  # so wider vectors make the sample smaller
MAX_LABELS = 500


@dataclass(frozen=True)
class Embeddings:
    table: DataFrame
    roles: Mapping[str, str]  # of each vector column
    dim: int

    @property
    def typed(self) -> bool:
        return "type" in self.table.columns

    @property
    def sample_size(self) -> int:
        return min(MAX_SAMPLE, MAX_SAMPLE_FLOATS // (self.dim * len(self.roles)))

    def describing(self) -> list[str]:
        """The columns that describe a node: its own vector, or else all that it has, side by side."""
        return [column for column, role in self.roles.items() if role == "node"] or list(self.roles)

    def ends(self) -> tuple[str, str]:
        """The columns that stand for a node as an edge's source, and as its destination."""
        by_role, own = {role: column for column, role in self.roles.items()}, self.describing()[0]
        return by_role.get("source", own), by_role.get("target", own)

    def hashed(self) -> DataFrame:
        """With `node`, the hash by which edges name it, and a `type` that is empty in an untyped run."""
        node = key_hash(node_key("id", "type" if self.typed else None), self.typed)
        return self.table.withColumns({"node": node} | ({} if self.typed else {"type": F.lit("")}))


@dataclass(frozen=True)
class Labelled:
    vectors: np.ndarray  # a row a node, in the order of their ids; zero where the run has none
    labels: np.ndarray  # bool: a row a node, and a column a label
    total: int  # labelled nodes, before sampling
    missing: int  # those of them that have no vector


def matrix(column: pa.ChunkedArray) -> np.ndarray:
    """A column of vectors as a matrix, with zeros for a null."""
    vectors = column.combine_chunks()
    known = vectors.is_valid().to_numpy(zero_copy_only=False)
    values = vectors.flatten().to_numpy().reshape(known.sum(), -1)
    require(np.isfinite(values).all(), "the run has vectors that are not finite, so it cannot be scored")
    rows = np.zeros((len(known), values.shape[1]), np.float32)
    rows[known] = values
    return rows


def labelled_sample(embeddings: Embeddings, labels: DataFrame, name: str, node_type: str | None, seed: int) -> Labelled:
    vectors = embeddings.table.withColumn("id", F.col("id").cast("string"))
    require(embeddings.typed or node_type is None, "the nodes of this run have no types; leave out --type")
    key = ["id", "type"] if embeddings.typed and "type" in labels.columns else ["id"]
    if node_type is not None:
        vectors = vectors.where(F.col("type") == node_type)
        labels = labels.where(F.col("type") == node_type) if "type" in key else labels
    names = sorted(row.label for row in labels.select("label").distinct().limit(MAX_LABELS + 1).collect())
    require(len(names) <= MAX_LABELS, f"{name} has more labels than the limit of {MAX_LABELS}; keep the commonest")
    require(len(names) > 1, f"{name} has {len(names)} distinct labels{_among(node_type)}, and classification needs two")
    if pair := spelt_alike(names):
        log.warning("%s: %r and %r count as two labels; if they are one, spell them alike", name, *pair)

    columns = embeddings.describing()
    nodes = labels.groupBy(key).agg(F.collect_set("label").alias("labels"))
    joined = nodes.join(vectors.select(*key, F.concat(*columns).alias("vector")), key, "left").persist()
    try:
        total, found, rows = joined.agg(F.count_distinct(*key), F.count("vector"), F.count("*")).collect()[0]
        require(total == rows, f"{name}: some ids name nodes of several types; pass --type, or add a column named type")
        sample = joined.orderBy(F.xxhash64(F.lit(seed), *key)).limit(embeddings.sample_size).toArrow()
    finally:
        joined.unpersist()
    sample = sample.sort_by([(column, "ascending") for column in key])
    require(
        sample["vector"].null_count < len(sample),
        f"{name}: its ids, such as {sample['id'][0].as_py()!r}, name no node{_among(node_type)} in the run",
    )
    return Labelled(matrix(sample["vector"]), _indicator(sample["labels"].to_pylist(), names), total, total - found)


def spelt_alike(labels: Sequence[str]) -> tuple[str, str] | None:
    """Two labels that differ only in letter case, Unicode form or a final full stop."""
    seen: dict[str, str] = {}
    for label in labels:
        first = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip(". "), label)
        if first != label:
            return first, label
    return None


def _among(node_type: str | None) -> str:
    return "" if node_type is None else f" of the type {node_type!r}"


def _indicator(lists: Sequence[list[str]], names: list[str]) -> np.ndarray:
    places, table = {name: place for place, name in enumerate(names)}, np.zeros((len(lists), len(names)), bool)
    for row, own in zip(table, lists, strict=True):
        row[[places[name] for name in own]] = True
    return table
