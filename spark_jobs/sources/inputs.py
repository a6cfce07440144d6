"""Opens each input, whatever its format, as tables."""

from collections.abc import Iterator, Sequence
from itertools import chain

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from psembed.errors import InputError
from psembed.spark_jobs.sources.adjacency import read_adjacency
from psembed.spark_jobs.sources.delimited import read_delimited
from psembed.spark_jobs.sources.failures import explained
from psembed.spark_jobs.sources.files import FileSystems, Listing
from psembed.spark_jobs.sources.formats import detect_format
from psembed.spark_jobs.sources.json_lines import first_object, read_json_lines
from psembed.spark_jobs.sources.lines import Head, decode_head, read_lines
from psembed.spark_jobs.sources.matrix_market import read_matrix_market
from psembed.spark_jobs.sources.settings import Format, SourceSettings
from psembed.spark_jobs.sources.table import Table, from_frame

COLUMNAR = {"parquet": "Parquet", "orc": "ORC"}


def open_inputs(spark: SparkSession, inputs: Sequence[str] | DataFrame, settings: SourceSettings) -> list[Table]:
    given = isinstance(inputs, DataFrame) or len(inputs) > 0
    if given + (settings.table is not None) + (settings.sql is not None) != 1:
        raise InputError("give the edges in exactly one way: as paths, with --table, or with --sql")
    if isinstance(inputs, DataFrame):
        if inputs.isStreaming:
            raise InputError("the DataFrame is a stream; pass a batch DataFrame")
        return [from_frame("the DataFrame", inputs, "a Spark DataFrame")]
    if settings.table is not None:
        with explained(f"--table {settings.table}", any_failure=True):
            return [from_frame(settings.table, spark.table(settings.table), "a catalog table")]
    if settings.sql is not None:
        with explained("the --sql query", any_failure=True):
            return [from_frame("the query", spark.sql(settings.sql), "Spark SQL")]
    storage = FileSystems(spark)
    return [table for listing in list_inputs(storage, inputs) for table in open_files(storage, listing, settings)]


def list_inputs(storage: FileSystems, paths: Sequence[str]) -> list[Listing]:
    listings = storage.list_all([paths] if isinstance(paths, str) else [str(path) for path in paths])
    seen: set[str] = set()
    for listing in listings:
        if twice := seen.intersection(listing.files):
            raise InputError(f"{min(twice)} is named twice among the inputs, so its rows would count double")
        seen.update(listing.files)
    return listings


def identify(storage: FileSystems, listing: Listing, format: Format, encoding: str) -> tuple[Format, Iterator[Head]]:
    """The format of the files and, if it is text, the head of each that is not blank."""

    def name(file: str) -> str:
        return listing.name if file == listing.base else file[len(listing.base) + 1 :]

    heads = ((file, head) for file, head in storage.heads(listing.files) if head)
    first = next(heads, None)
    if first is None:
        raise InputError(f"{listing.name} is empty")
    found = detect_format(first[0], name(first[0]), first[1]) if format == "auto" else format

    def texts() -> Iterator[Head]:
        blank = True
        for file, head in chain([first], heads):
            if format == "auto" and detect_format(file, name(file), head) != found:
                raise InputError(
                    f"{listing.name}: {name(first[0])} and {name(file)} differ in format; pass them as separate inputs"
                )
            text = decode_head(file, name(file), head, encoding)
            if not text.whole or any(line.strip() for line in text.lines):
                blank = False
                yield text
        if blank:
            raise InputError(f"{listing.name} is empty")

    return found, texts()


def read_columnar(spark: SparkSession, listing: Listing, format: Format) -> DataFrame:
    with explained(f"{listing.name} ({COLUMNAR[format]})", any_failure=True):
        try:
            return listing.reader(spark).load(listing.pattern, format, mergeSchema="true")
        except AnalysisException as error:
            if "TIMESTAMP(NANOS" not in str(error):
                raise
        # pandas writes nanoseconds. Spark reads them as integers, but infers that only under this setting,
        # which is made in a copy of the caller's session.
        copy = SparkSession(spark.sparkContext, spark._jsparkSession.cloneSession())
        copy.conf.set("spark.sql.legacy.parquet.nanosAsLong", "true")
        schema = listing.reader(copy).load(listing.pattern, format, mergeSchema="true").schema
        return listing.reader(spark).load(listing.pattern, format, schema)


def open_files(storage: FileSystems, listing: Listing, settings: SourceSettings) -> list[Table]:
    spark = storage.spark
    format, heads = identify(storage, listing, settings.format, settings.encoding)
    if format in COLUMNAR:
        return [from_frame(listing.name, read_columnar(spark, listing, format), COLUMNAR[format])]
    with explained(listing.name):
        if format == "csv":
            tables = read_delimited(spark, listing, heads, settings)
            if not tables:
                raise InputError(f"{listing.name} has no rows, only comments or separators")
            return tables
        if format == "mtx":
            return [
                read_matrix_market(head.name, head.lines, read_lines(spark, listing, [head.file], settings.encoding))
                for head in heads
            ]
        head = next(heads)
        lines = read_lines(spark, listing, listing.files, settings.encoding)
        if format == "adjacency":
            return [read_adjacency(listing.name, lines, settings.delimiter)]
        return [read_json_lines(listing.name, first_object(head), lines, listing.partition_keys)]
