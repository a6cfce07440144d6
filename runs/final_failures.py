"""YARN runs a failed driver again, whatever its exit code. A failure that no retry would mend is not made twice."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from psembed.errors import DivergedError, GateError, InputError, PsembedError
from psembed.runs.manifest import Record
from psembed.runs.storage.places import Place

FORMAT = 1
_FINAL = {kind.exit_code: kind for kind in (InputError, DivergedError, GateError)}


class _Failure(Record):
    """It has no message, which might name a node that is erased later."""

    format: int
    attempt: int
    exit_code: int


@contextmanager
def failing_once(out: Place) -> Iterator[None]:
    """In a later attempt of the same YARN application, fail at once as the block did."""
    container = re.fullmatch(r"container_(?:e\d+_)?(\d+_\d+)_(\d+)_\d+", os.environ.get("CONTAINER_ID", ""))
    if not container:
        yield
        return
    file, attempt = out / "leases" / f"failed-application_{container[1]}.json", int(container[2])
    if attempt > 1 and file.exists() and (earlier := _Failure.load(file)).attempt < attempt:
        message = f"attempt {earlier.attempt} of this application failed for a cause that no retry mends; see its log"
        raise _FINAL.get(earlier.exit_code, PsembedError)(message)
    try:
        yield
    except tuple(_FINAL.values()) as error:
        with suppress(PsembedError, OSError):
            (out / "leases").make_folder()
            _Failure(format=FORMAT, attempt=attempt, exit_code=error.exit_code).save(file)
        raise
