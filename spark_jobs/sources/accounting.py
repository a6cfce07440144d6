"""Counts the kept and the dropped rows in one Spark job, and builds the error for bad rows."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from pyspark.sql import Column, DataFrame, Observation
from pyspark.sql import functions as F

from psembed.errors import InputError
from psembed.spark_jobs.sources.lines import ENCODING_ADVICE
from psembed.spark_jobs.sources.values import MAX_ID_BYTES, MAX_WEIGHT, MIN_WEIGHT

# A row's `verdict` is null if it is kept, and otherwise one of these.
NOT_ROWS = ("blank", "comment", "header")
LEFT_OUT = ("before_since", "from_until_on", "no_neighbours")
BAD = {  # what such a row has, and what to do
    "undecodable": ("bytes that are not text in the encoding", ENCODING_ADVICE),
    "open_quote": ("a quote left open", "a field cannot span lines, so close it or convert the table to Parquet"),
    "broken_quotes": ("a broken quote", 'write a quote inside a quoted field as ""'),
    "wrong_field_count": ("too few or too many fields", ""),
    "comment_or_edge": (
        "the form of both a comment and an edge",
        "start a comment with ##, and quote an id that starts with # or %",
    ),
    "invalid_json": ("something other than one JSON object", ""),
    "punctuated_list": ("punctuation between ids", "name a separator other than spaces with --delimiter"),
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
_SAMPLES = 3
_SAMPLE_CHARACTERS = 100


def with_example(rows: DataFrame, shown: Column, file: Column) -> DataFrame:
    """Add `example`: the text of a bad row, and null for any other so that the cache stays small."""
    text = F.struct(file.alias("file"), F.substring(F.make_valid_utf8(shown), 1, _SAMPLE_CHARACTERS).alias("text"))
    bad = F.expr(f"verdict not in {NOT_ROWS + LEFT_OUT}")
    return rows.withColumn("example", F.when(bad, text))


def measure(rows: DataFrame, measures: Mapping[str, Column]) -> dict[str, Any]:
    """Aggregate in one job without a shuffle, which also fills the cache of `rows`."""
    observation = Observation()
    observed = rows.observe(observation, *(column.alias(name) for name, column in measures.items()))
    observed.write.format("noop").mode("overwrite").save()
    return observation.get


def count_verdicts(rows: DataFrame, measures: Mapping[str, Column]) -> tuple[Counter[str], dict[str, Any]]:
    """The number of rows with each verdict (`kept` for none), and the values of further aggregates."""
    verdicts = ("kept", *NOT_ROWS, *LEFT_OUT, *BAD)
    counts = ", ".join(["count_if(verdict is null)", *(f"count_if(verdict = '{verdict}')" for verdict in verdicts[1:])])
    values = measure(rows, {"counts": F.expr(f"concat_ws(' ', {counts})"), **measures})
    return +Counter(dict(zip(verdicts, map(int, values["counts"].split()), strict=True))), values


def refusal(name: str, rows: DataFrame, counts: Counter[str], droppable: bool) -> InputError:
    """The error for the bad rows among `rows`, with a few of each kind."""
    parts = []
    for verdict in [verdict for verdict in BAD if counts[verdict]]:
        fault, advice = BAD[verdict]
        examples = [row[0] for row in rows.where(F.col("verdict") == verdict).select("example").take(_SAMPLES)]
        shown = " | ".join(_printable(example.text) for example in examples)
        files = {example.file for example in examples} - {None, name}
        where = f" in {', '.join(sorted(files))}" if files else ""
        number = "1 row has" if counts[verdict] == 1 else f"{counts[verdict]:,} rows have"
        parts.append(f"{number} {fault} (first{where}: {shown})" + (f"; {advice}" if advice else ""))
    ending = "; fix them or pass --bad-rows drop" if droppable else ""
    return InputError(f"{name}: {'; '.join(parts)}{ending}")


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
