"""A form of file that works for one subject works for all."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pytest
from deltalake import write_deltalake
from pyarrow import parquet

from psembed.pipeline.models.examples import Columns, open_examples, read_examples
from psembed.spark_jobs.sources import SourceSettings
from psembed.spark_jobs.sources.edges import load_edges
from psembed.spark_jobs.sources.features import load_feature_table
from psembed.spark_jobs.sources.nodes import load_id_list, node_types, read_labels, read_walks
from psembed.spark_jobs.sources.reader import Reader

IDS = ["007", "7", "北京"]
NODES = pa.table({"id": IDS, "type": pa.nulls(3, pa.string())})

# The names of two columns, and a reader of the first.
SUBJECTS = {
    "edges": ("src", "dst", lambda path: load_edges(None, [path], SourceSettings()).rows["src"]),
    "nodes": ("node", "type", lambda path: node_types(Reader(None), path, "UTF-8")["node"]),
    "labels": ("node", "label", lambda path: read_labels(Reader(None), path, "UTF-8")["id"]),
    "ids": ("id", "why", lambda path: load_id_list(None, path)["id"]),
    "walks": ("walk", "owner", lambda path: read_walks(Reader(None), [path])["walk"].combine_chunks().flatten()),
    "features": ("id", "colour", lambda path: load_feature_table(None, path, SourceSettings(), NODES).rows["id"]),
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


FORMS = [spreadsheet, line_breaks, parts, indexed, json_lines, unknown_types, delta]


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("save", FORMS)
def test_every_form_serves_every_subject(tmp_path, save, subject):
    *header, read = SUBJECTS[subject]
    save([header, *([id, "x"] for id in IDS)], tmp_path / "table")
    assert sorted(read(str(tmp_path / "table")).to_pylist()) == IDS


@pytest.mark.slow
@pytest.mark.parametrize("save", FORMS)
def test_every_form_serves_examples(spark, tmp_path, save):
    save([["id", "label"], *([id, "x"] for id in IDS)], tmp_path / "table")
    settings = SourceSettings(header=True)
    tables = open_examples(spark, [str(tmp_path / "table")], settings)
    with read_examples(spark, tables, Columns(["id"], {}, {}), settings) as found:
        assert sorted(row.id0 for row in found.rows.collect()) == IDS
