"""Counts the kept and the dropped rows in one Spark job if none is bad, and builds the error for bad rows."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import Column, DataFrame, Observation
from pyspark.sql import functions as F

from psembed.errors import InputError, require
from psembed.spark_jobs.engine.tasks import union_of
from psembed.spark_jobs.engine.versions import (
    decodable,
)
from psembed.spark_jobs.sources.failures import explained
from psembed.spark_jobs.sources.lines import ENCODING_ADVICE
from psembed.spark_jobs.sources.table import Field, Table, joint_name
from psembed.spark_jobs.sources.values import MAX_ID_BYTES, MAX_WEIGHT, MIN_WEIGHT

# A row's `verdict` is null if it is kept, and otherwise one of these.
NOT_ROWS = ("blank", "comment", "header")
LEFT_OUT = ("before_since", "from_until_on", "no_neighbours")
BAD = {  # what such a row has, and what to do
    "undecodable": ("bytes that are not text in the encoding", ENCODING_ADVICE),
    "open_quote": ("a quote left open", 'close it, or quote the whole field and write each quote in it as ""'),
    "broken_quotes": ("a broken quote", 'write a quote inside a quoted field as ""'),
    "wrong_field_count": ("too few or too many fields", ""),
    "comment_or_edge": (
        "the form of both a comment and an edge",
        "start a comment with ##, and quote an id that starts with # or %",
    ),
    "invalid_json": ("something other than one JSON object", ""),
    "punctuated_list": ("punctuation between ids", "separate all ids alike, and name a separator with --delimiter"),
    "no_list": ("no list of ids or labels that can be parsed", 'check its syntax; a list is like ["a", "b"]'),
    "empty_step": ("a null or empty id", ""),
    "wrong_types": ("types that do not match its ids", ""),
    "outside_matrix": ("a row or column outside the matrix", ""),
    "empty_id": ("an empty id", ""),
    "long_id": (f"an id longer than the limit of {MAX_ID_BYTES:,} bytes", ""),
    "unreadable_time": (
        "a missing or unreadable time",
        "give the spelling with --time-format, such as dd/MM/yyyy or 'M/d/yyyy H:mm:ss', or pass --time none",
    ),
    "comma_in_weight": ("a comma in the weight", "pass --decimal-comma if 1,5 means 1.5, or remove thousands commas"),
    "unreadable_weight": ("a weight that is missing or not a finite number", "--weight none ignores all weights"),
    "negative_weight": ("a negative weight", "--weight none ignores all weights"),
    "extreme_weight": (f"a weight that is infinite or outside {MIN_WEIGHT:g} to {MAX_WEIGHT:g}", ""),
    "untyped_node": ("a node without a type", ""),
    "unreadable_label": (
        "a label that is missing, or is not 0, 1, true, false, yes or no",
        "for other labels, name the one to predict with --positive",
    ),
    "unreadable_number": (
        "something other than a finite number in a numeric column",
        "pass --decimal-comma if 1,5 means 1.5, or fit with the column in --categorical or --ignore",
    ),
}
# These cast doubt on other rows too, such as the rest of a quoted field, so dropping them mends nothing.
NEVER_DROPPED = ("undecodable", "open_quote")


@dataclass(frozen=True)
class Checked:
    name: str
    rows: DataFrame  # all of them, with `verdict` and `example`
    counts: Counter[str]  # of each verdict, and `kept`
    values: dict[str, Any]  # of the measures

    @property
    def dropped(self) -> int:
        return sum(self.counts[verdict] for verdict in BAD)

    @property
    def kept(self) -> DataFrame:
        return self.rows.where("verdict is null").drop("verdict", "example")


def with_verdict(
    table: Table, values: Mapping[str, Column], verdicts: list[Column], shown: Sequence[Field] = ()
) -> DataFrame:
    """The `values` of each row, its first `verdict`, and as `example` the text of a bad row or its `shown` fields."""
    rows = table.frame.withColumns(dict(values)).withColumn("verdict", F.coalesce("verdict", *verdicts))
    cells = [F.coalesce(F.col(field.key).cast("string"), F.lit("null")) for field in shown or table.fields[:20]]
    text = F.substring(decodable(F.col("line") if table.text else F.concat_ws(",", *cells)), 1, 100)
    example = F.when(F.expr(f"verdict not in {NOT_ROWS + LEFT_OUT}"), F.struct("file", text.alias("text")))
    return rows.select(*values, "verdict", example.alias("example"))


def check_rows(
    tables: list[Table],
    parse: Callable[[Table], DataFrame],
    bad_rows: str | None = None,
    measures: Mapping[str, Column] | None = None,
    cache: bool = False,
    noun: str = "row",
) -> Checked:
    """Count the verdicts that `parse` gives through `with_verdict`, and refuse bad rows unless `bad_rows` is drop.

    With `cache`, the rows are the caller's to unpersist.
    """
    name = joint_name([table.name for table in tables])
    usual = NOT_ROWS + LEFT_OUT
    tally = ", ".join(
        ["count_if(verdict is null)", "count(verdict)", *(f"count_if(verdict = '{one}')" for one in usual)]
    )
    with explained(name), ExitStack() as cached:
        parts = [parse(table) for table in tables]
        require(len({len(part.columns) for part in parts}) == 1, f"{name}: only some of the inputs give node types")
        rows = union_of(parts)
        if cache:
            cached.callback(rows.persist().unpersist)
        values = measure(rows, {"counts": F.expr(f"concat_ws(' ', {tally})"), **(measures or {})})
        kept, others, *found = map(int, values["counts"].split())
        counts = +Counter(kept=kept, **dict(zip(usual, found, strict=True)))
        if others > sum(found):
            counts.update(
                {row[0]: row[1] for row in rows.where(f"verdict not in {usual}").groupBy("verdict").count().collect()}
            )
        if counts["open_quote"] and any(table.multiline for table in tables):
            cached.close()
            joined = [replace(one, frame=one.multiline(), multiline=None) if one.multiline else one for one in tables]
            return check_rows(joined, parse, bad_rows, measures, cache, noun)
        fatal = [verdict for verdict in NEVER_DROPPED if counts[verdict]]
        bad = fatal or [verdict for verdict in BAD if counts[verdict]]
        if fatal or (bad and (bad_rows != "drop" or not counts["kept"])):
            ending = (
                "; fix them or pass --bad-rows drop" if bad_rows == "refuse" and counts["kept"] and not fatal else ""
            )
            raise InputError(f"{name}: {'; '.join(_fault(name, rows, one, counts[one], noun) for one in bad)}{ending}")
        cached.pop_all()
    return Checked(name, rows, counts, values)


def measure(rows: DataFrame, measures: Mapping[str, Column]) -> dict[str, Any]:
    """Aggregate in one job without a shuffle, which also fills the cache of `rows`."""
    observation = Observation()
    observed = rows.observe(observation, *(column.alias(name) for name, column in measures.items()))
    observed.write.format("noop").mode("overwrite").save()
    return observation.get


def _fault(name: str, rows: DataFrame, verdict: str, count: int, noun: str) -> str:
    """What is wrong with the rows that have this verdict, with the first few."""
    fault, advice = BAD[verdict]
    examples = [row[0] for row in rows.where(F.col("verdict") == verdict).select("example").take(3)]
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in " | ".join(example.text for example in examples))
    files = {example.file for example in examples} - {None, name}
    where = f" in {', '.join(sorted(files))}" if files else ""
    number = f"1 {noun} has" if count == 1 else f"{count:,} {noun}s have"
    return f"{number} {fault} (first{where}: {shown})" + (f"; {advice}" if advice else "")
