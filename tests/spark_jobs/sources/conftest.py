from pathlib import Path

import pytest

from psembed.spark_jobs.sources.edges import read_edges
from psembed.spark_jobs.sources.settings import SourceSettings

CASES = Path(__file__).parent / "cases"


@pytest.fixture
def write(tmp_path):
    def write(content, name="edges.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def read(spark):
    """Read paths or a DataFrame. The result also has its rows as sorted tuples in `edges`."""

    def read(*inputs, **settings):
        source = inputs if all(isinstance(item, str) for item in inputs) else inputs[0]
        table = read_edges(spark, source, SourceSettings(**settings))
        table.edges = sorted(map(tuple, table.rows.collect()))
        table.release()
        assert table.rows_kept == len(table.edges)
        assert table.rows_read == table.rows_kept + sum(table.dropped.values())
        return table

    return read


@pytest.fixture
def unusual_session(spark):
    """The session as a caller might have configured it."""
    config = {
        "spark.sql.session.timeZone": "America/New_York",
        "spark.sql.ansi.enabled": "false",
        "spark.sql.caseSensitive": "true",
        "spark.sql.files.ignoreCorruptFiles": "true",
        "spark.sql.files.maxPartitionBytes": "4096",
        "spark.sql.parser.escapedStringLiterals": "true",
    }
    before = {key: spark.conf.get(key) for key in config}
    for key, value in config.items():
        spark.conf.set(key, value)
    yield spark
    after = {key: spark.conf.get(key) for key in config}
    for key, value in before.items():
        spark.conf.set(key, value)
    assert after == config
