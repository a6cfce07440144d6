"""A form of file that works for one subject works for all."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pytest
from deltalake import write_deltalake
from pyarrow import parquet

from psembed.spark_jobs.classifiers.examples import Columns, open_examples, read_examples
from psembed.spark_jobs.sources.edges import read_edges
from psembed.spark_jobs.sources.id_lists import read_id_list
from psembed.spark_jobs.sources.labels import read_labels, read_node_types
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.walks import read_walks

IDS = ["007", "7", "北京"]


def edges(spark, path):
    table = read_edges(spark, [path], SourceSettings())
    rows = table.rows.collect()
    table.release()
    return rows


def examples(spark, path):
    settings = SourceSettings(header=True)
    with read_examples(open_examples(spark, [path], settings), Columns(["id"], {}, {}), settings) as found:
        return found.rows.select("id0").collect()


def id_list(spark, path):
    frame = read_id_list(spark, path)
    rows = frame.collect()
    frame.unpersist()
    return rows


# The names of two columns, and a reader whose rows start with the first.
SUBJECTS = {
    "edges": ("src", "dst", edges),
    "nodes": ("node", "type", lambda spark, path: read_node_types(spark, path, "UTF-8").collect()),
    "labels": ("node", "label", lambda spark, path: read_labels(spark, path, "UTF-8").collect()),
    "ids": ("id", "why", id_list),
    "walks": ("walk", "owner", lambda spark, path: read_walks(spark, [path]).selectExpr("walk[0]").collect()),
    "examples": ("id", "label", examples),
}


def text(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def arrow(rows):
    return pa.Table.from_pylist([dict(zip(rows[0], row, strict=True)) for row in rows[1:]])


def spreadsheet(rows, path):
    padded = [[*row, ""] for row in rows]
    path.write_text("\ufeffsep=;\r\n" + text([*padded, ["", "", ""]], delimiter=";"), newline="")


def line_breaks(rows, path):
    notes = ["note", "one", 'two,\n\n"three"', "four"]
    path.write_text(text([*row, note] for row, note in zip(rows, notes, strict=True)), newline="")


def parts(rows, path):
    path.mkdir()
    (path / "0.tsv.gz").write_bytes(gzip.compress(("# made today\n" + text(rows[:2], delimiter="\t")).encode()))
    (path / "1.csv").write_text(text(row[::-1] for row in rows[:1] + rows[2:]), newline="")


def indexed(rows, path):
    arrow(rows).to_pandas().to_csv(path)


def json_lines(rows, path):
    path.write_text("\n".join(map(json.dumps, arrow(rows).to_pylist())))


def unknown_types(rows, path):
    parquet.write_table(arrow(rows).append_column("event", pa.array([bytes(16)] * 3, pa.uuid())), path)


def delta(rows, path):
    write_deltalake(path, arrow([rows[0], ["gone", "x"]]))
    write_deltalake(path, arrow(rows), mode="overwrite")


SLOW = [
    pytest.param(form, marks=pytest.mark.slow)
    for form in (line_breaks, parts, indexed, json_lines, unknown_types, delta)
]


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("save", [spreadsheet, *SLOW])
def test_every_form_serves_every_subject(spark, tmp_path, save, subject):
    *header, read = SUBJECTS[subject]
    save([header, *([id, "x"] for id in IDS)], tmp_path / "table")
    assert sorted(row[0] for row in read(spark, str(tmp_path / "table"))) == IDS
