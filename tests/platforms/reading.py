"""Holds a Spark's readers to this process's: `python -m tests.platforms.reading FOLDER [URL OF SPARK CONNECT]`."""

import sys
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from psembed.runs.erased import NOBODY
from psembed.spark_jobs.engine.hadoop import HadoopLocation
from psembed.spark_jobs.engine.internals import collected, distributed
from psembed.spark_jobs.engine.session import SHORT_LIFE, start_spark
from psembed.spark_jobs.engine.tasks import as_frame
from psembed.spark_jobs.sources import SourceSettings
from psembed.spark_jobs.sources import spark as spark_reader
from psembed.spark_jobs.sources.edges import load_edges, read_edges
from psembed.spark_jobs.sources.features import FeatureReader, load_feature_table
from psembed.spark_jobs.sources.reader import on_spark
from tests.spark_jobs.sources.conftest import tuples
from tests.spark_jobs.sources.test_on_spark import arrow, log, text


def compare(folder, remote=None):
    spark = start_spark(2, flags=[SHORT_LIFE], remote=remote)

    def same(inputs, **flags):
        settings = SourceSettings(bad_rows="drop", **flags)
        here = load_edges(lambda: spark, inputs, settings)
        there = read_edges(spark, inputs, settings)
        assert (tuples(collected(there.rows)), there.dropped) == (tuples(here.rows), here.dropped)
        return here

    rows = log(300)
    (folder / "day=1").mkdir()
    (folder / "e.csv").write_text(text(rows, '"one\n\ntwo"'))
    (folder / "nodes.csv").write_text("node,type,sizes\n" + "".join(f"i{n},t,{n % 3}\n" for n in range(75)))
    times = pa.array([row[3] * 10**9 for row in rows], pa.timestamp("ns"))
    parquet.write_table(arrow(rows).set_column(3, "time", times), folder / "day=1/e.parquet")
    same(arrow(rows), sequences=True, nodes=str(folder / "nodes.csv"))
    query = "select 1 as src, 2L as dst, timestamp'2024-01-01 00:00:00Z' as time, map(1, 2) as m, interval 1 year as i"
    assert same([], sql=query).latest_time == 1704067200

    spark_reader.Storage = lambda: spark_reader.Hadoop(spark)  # as if only Hadoop could open the files
    same([str(folder / "e.csv")])
    same([str(folder / "day=*")], weight="day")
    nodes = pa.table({"id": [f"i{n}" for n in range(80)], "type": ["t"] * 80})
    given = str(folder / "nodes.csv"), SourceSettings()
    there = FeatureReader(on_spark(spark), *given, distributed(spark, nodes), ["t"], ["t"], None, False, NOBODY).read()
    assert tuples(collected(as_frame(there.rows))) == tuples(load_feature_table(None, *given, nodes).rows)

    if not remote:
        path = spark._jvm.org.apache.hadoop.fs.Path((folder / "written").as_uri())
        place = HadoopLocation(spark, path.getFileSystem(spark._jsc.hadoopConfiguration()), path)
        place.replace("whole")
        assert place.read() == b"whole"


if __name__ == "__main__":
    compare(Path(sys.argv[1]), *sys.argv[2:])
