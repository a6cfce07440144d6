"""Small files that a reader must never find half written."""

import os
import uuid
from pathlib import Path


def replace_text(path: Path, text: str) -> None:
    """Put `text` at `path` in one step that survives a crash of the process or the machine."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
