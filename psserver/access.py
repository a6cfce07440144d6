"""Who may call: a shared token and TLS, the same on every link of a tier."""

import hmac
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import grpc

from psembed.errors import InputError, require


@dataclass(frozen=True)
class Access:
    """It travels to Spark's tasks with the token in it. TLS files are paths, which each host reads for itself."""

    token: str = field(default="", repr=False)
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_name: str | None = None
    mutual_tls: bool = False

    @classmethod
    def load(cls, token_file: str | Path | None = None, **tls: Any) -> "Access":
        token = _read(token_file).decode("utf-8-sig", errors="replace").strip() if token_file else ""
        usable = re.fullmatch(r"[!-~]{16,4096}", token) or not token_file
        require(usable, f"{token_file} should hold one token of 16 or more ASCII characters, without spaces")
        access = cls(token, **tls)
        require(bool(access.tls_cert) == bool(access.tls_key), "--tls-cert and --tls-key go together")
        require(access.tls_ca or not any(tls.values()), "TLS needs --tls-ca, the authority that peers are checked by")
        access.channel_credentials()
        return access

    def with_fresh_token(self) -> "Access":
        return replace(self, token=secrets.token_urlsafe(32))

    def for_child(self, folder: Path) -> dict[str, Any]:
        """The arguments of `load` for a child process. Anyone can read those, so the token goes by a private file."""
        if self.token:
            (folder / "token").touch(0o600)
            with (folder / "token").open("r+") as file:  # not emptied first: a sibling may be reading the same token
                file.write(self.token)
        tls = {name: value for name, value in vars(self).items() if name != "token"}
        return tls | {"token_file": str(folder / "token") if self.token else None}

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def channel_credentials(self) -> grpc.ChannelCredentials | None:
        if not self.tls_ca:
            return None
        return grpc.ssl_channel_credentials(*(_pem(path) if path else None for path in self._files))

    def server_credentials(self) -> grpc.ServerCredentials | None:
        if not self.tls_ca:
            return None
        require(self.tls_cert, "to serve TLS, give --tls-cert and --tls-key")
        authority, key, certificate = (_pem(str(path)) for path in self._files)
        return grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=self.mutual_tls)

    @property
    def _files(self) -> tuple[str | None, ...]:
        return self.tls_ca, self.tls_key, self.tls_cert


OPEN = Access()


class TokenCheck(grpc.ServerInterceptor):
    """Stands before every method, those of health and reflection too, and refuses a call before it is read."""

    def __init__(self, access: Access) -> None:
        ((self._header, expected),) = access.metadata
        self._expected = expected.encode()

    def intercept_service(self, continuation: Callable[[Any], Any], call: grpc.HandlerCallDetails) -> Any:
        given = dict(call.invocation_metadata).get(self._header, "")
        if hmac.compare_digest(given.encode(errors="replace"), self._expected):
            return continuation(call)
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")
        )


def _read(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _pem(path: str) -> bytes:
    data = _read(path)
    require(b"-----BEGIN " in data, f"{path} is not a PEM file")
    return data
