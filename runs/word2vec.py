"""Export in word2vec's formats, in which a key ends at the first space."""

import re
from contextlib import nullcontext
from pathlib import Path
from urllib.parse import quote

from psembed.errors import BusyError, InputError
from psembed.psserver.files import replacing
from psembed.runs.reader import LocalVectors

_UNSAFE = re.compile(r"[\s%\x00-\x1f]")


def key(node_id: str, node_type: str | None) -> str:
    """`id`, or `type:id`, with white space and % escaped as in a URL, which `urllib.parse.unquote` reverses."""

    def escape(text: str) -> str:
        return _UNSAFE.sub(lambda match: quote(match[0]), text)

    return escape(node_id) if node_type is None else f"{escape(node_type).replace(':', '%3A')}:{escape(node_id)}"


def export_word2vec(vectors: LocalVectors, path: Path, node_type: str | None, binary: bool) -> tuple[int, int]:
    """Write one type of node, under bare ids, or all. Returns how many vectors, and how many keys were escaped.

    The vectors stream through, where gensim's writer would need them all in memory.
    """
    count, written, escaped = sum(len(ids) for ids, _, _ in vectors.blocks(node_type)), 0, 0
    numbers = " ".join(["%.9g"] * vectors.dim)
    is_stream = path.exists() and not path.is_file()  # a pipe or a device, which cannot be replaced
    try:
        with nullcontext(path) if is_stream else replacing(path.resolve()) as draft, draft.open("wb") as file:
            file.write(f"{count} {vectors.dim}\n".encode())
            for ids, types, matrix in vectors.blocks(node_type):
                for node_id, kind, row in zip(ids.to_pylist(), types.to_pylist(), matrix, strict=True):
                    name = key(node_id, None if node_type else kind)
                    escaped += "%" in name
                    values = row.tobytes() if binary else (numbers % tuple(row.tolist())).encode()
                    file.write(name.encode() + b" " + values + b"\n")
                written += len(ids)
            if written != count:
                raise BusyError(f"{vectors.name} was changed while it was being read; try again")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return count, escaped
