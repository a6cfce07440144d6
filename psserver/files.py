"""Writes a local file or folder so that a reader never finds it half written."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from psembed.errors import local_error


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """An unused hidden name in the same folder. Whatever has that name after the block is removed."""
    scratch = path.with_name(f".psembed-{uuid.uuid4().hex}")
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):
            scratch.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write a draft. If the block succeeds, the draft is synced to disk and renamed to `path`."""
    with scratch_beside(path) as draft:
        yield draft
        if draft.is_file():
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)


def replace_text(path: Path, text: str) -> None:
    try:
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise local_error(error, f"cannot write to {path}") from None
