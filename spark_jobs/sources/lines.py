"""Text files as lines: the first few on the driver, and all of them in Spark."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from psembed.errors import InputError, require
from psembed.spark_jobs.engine import versions
from psembed.spark_jobs.sources.files import HEAD_BYTES, Listing

ENCODING_ADVICE = "save the text as UTF-8, or pass --encoding, such as ISO-8859-1 or UTF-16"
PLAIN_COMMENT = r"^\s*[#%]([\s#%]|$)"  # unlike `#tag`, which may be an id; means the same to Python and to Java
NULL = "\\N"  # as Hive, MySQL and PostgreSQL write it
_NO_DELIMITER = "\uffff"  # a code point that Unicode keeps out of text


@dataclass(frozen=True)
class Head:
    """The start of a text file."""

    file: str
    name: str  # for messages
    lines: list[str]  # only those that end within the head
    whole: bool  # whether that is all of the file


def decode_head(file: str, name: str, head: bytes, encoding: str) -> Head:
    whole = len(head) < HEAD_BYTES
    try:
        b"x".decode(encoding, "ignore")  # refuses codecs that are not for text
        text = codecs.getincrementaldecoder(encoding)().decode(head, final=whole)
    except LookupError:
        raise InputError(f"--encoding {encoding} is not a known encoding") from None
    except UnicodeError:
        raise InputError(f"{name} is not {encoding} text; {ENCODING_ADVICE}") from None
    lines = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))
    require(lines[0].count("\0") < 2, f"{name} is not {encoding} text; {ENCODING_ADVICE}")
    return Head(file, name, lines if whole else lines[:-1], whole)


def read_lines(spark: SparkSession, listing: Listing, files: Sequence[str], encoding: str) -> DataFrame:
    """Columns `line`, a string `p0`, `p1`... for each partition key, `file`, its `path`, and the `start` of a split."""
    schema = StructType([StructField(name, StringType()) for name in ("_line", *listing.partitions)])
    reader = listing.reader(spark).schema(schema)
    if codecs.lookup(encoding).name == "utf-8":
        frame = reader.text(listing.paths(files))
    else:  # only the CSV reader takes an encoding
        frame = reader.csv(listing.paths(files), sep=_NO_DELIMITER, quote="", encoding=encoding, multiLine=True)
    keys = [f"p{position}" for position in range(len(listing.partitions))]
    places = frame.select("*", *(f"_metadata.file_{part}" for part in ("name", "path", "block_start")))
    named = places.toDF("line", *keys, "file", "path", "start")
    # Files that were joined keep their byte-order marks. Bytes that are not UTF-8 must stay, to be refused.
    return named.withColumn("line", F.expr("if(startswith(line, '\ufeff'), substr(line, 2), coalesce(line, ''))"))


def line_verdict() -> Column:
    """The verdicts that need no parsing. Further cases can be chained to it."""
    line = F.col("line")
    undecodable = F.when(F.expr(versions.undecodable("line")), "undecodable")
    return undecodable.when(line.rlike(r"^\s*$"), "blank").when(line.rlike(PLAIN_COMMENT), "comment")
