"""Writes a table of scores for the user: as Parquet, or as CSV if its name says so."""

import csv
import io
import logging
import re
import shutil
from pathlib import Path

from pyspark.sql import DataFrame, Observation
from pyspark.sql import functions as F
from pyspark.sql.types import NumericType

from psembed.errors import require
from psembed.psserver.files import replacing, scratch_beside
from psembed.runs.storage.places import LocalPlace, Place
from psembed.spark_jobs.engine.executors import check_shared
from psembed.spark_jobs.engine.parquet import write_parquet
from psembed.spark_jobs.engine.tasks import task_errors
from psembed.spark_jobs.sources.values import NUMBER

log = logging.getLogger(__name__)

_FORMULA = rf"^(?!{NUMBER}$)'*[-+=@\t\r]"  # the apostrophes make the escape one that can be undone
_CSV = {"escape": '"', "ignoreLeadingWhiteSpace": "false", "ignoreTrailingWhiteSpace": "false"}


def require_new(place: Place) -> None:
    require(not place.exists(), f"{place} exists; remove it, or give --to a new name")


def write_result(frame: DataFrame, to: Place, csv_by_name: bool = True) -> None:
    """A local result appears whole or not at all. Elsewhere it is a folder, which Spark marks with `_SUCCESS`."""
    require_new(to)
    as_csv = csv_by_name and to.uri.lower().endswith(".csv")
    if isinstance(to, LocalPlace):
        _write_local(frame, to, as_csv)
    else:
        try:
            if as_csv:
                _write_csv(frame, to, header=True)
            else:
                write_parquet(frame, to, floats=False)
        except BaseException:
            to.remove()
            raise
    log.info("wrote %s", to)


def _write_local(frame: DataFrame, to: LocalPlace, as_csv: bool) -> None:
    with replacing(to.path) as draft, scratch_beside(to.path) as scratch:
        LocalPlace(scratch).make_folder()
        check_shared(frame.sparkSession, LocalPlace(scratch))
        if as_csv:
            _write_csv(frame, LocalPlace(scratch / "parts"), header=False)
            _join_parts(frame.columns, scratch / "parts", draft)
        else:
            write_parquet(frame, LocalPlace(draft), floats=False)
        require_new(to)


def _write_csv(frame: DataFrame, folder: Place, header: bool) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    plain = frame.toDF(*(f"c{i}" for i in range(len(frame.columns))))
    texts = {f.name: F.col(f.name).cast("string") for f in plain.schema if not isinstance(f.dataType, NumericType)}
    seen = Observation()
    risky = sum((F.count_if(text.rlike(_FORMULA)) for text in texts.values()), F.count_if(F.lit(False)))
    safe = plain.observe(seen, risky.alias("cells")).withColumns(
        {name: F.regexp_replace(text, _FORMULA, "'$0") for name, text in texts.items()}
    )
    with task_errors():
        (safe.toDF(*_header(frame.columns)) if header else safe).write.options(**_CSV).csv(folder.uri, header=header)
    if cells := seen.get["cells"]:
        log.warning("%s cells start like a formula, and were given a leading '; Parquet keeps them exact", f"{cells:,}")


def _header(columns: list[str]) -> list[str]:
    return [re.sub(_FORMULA, r"'\g<0>", name) for name in columns]


def _join_parts(columns: list[str], parts: Path, file: Path) -> None:
    header = io.StringIO()
    csv.writer(header, lineterminator="\n").writerow(_header(columns))
    with file.open("wb") as whole:
        whole.write(header.getvalue().encode())
        for path in sorted(parts.glob("part-*")):
            with path.open("rb") as part:
                shutil.copyfileobj(part, whole)
