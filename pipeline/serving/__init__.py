"""A run in memory: an application's own by `psembed.load`, or behind HTTP. Nothing here imports Spark."""

from pydantic import Field

from psembed.pipeline.settings import Options
from psembed.psserver.specs import LOOPBACK


class ServeOptions(Options):
    catalogue: str | None = Field(None, title="TABLE", description="The items' columns that rules name, by id.")
    rules: str | None = Field(None, title="FILE", description="YAML or JSON file of rules that hold for every call.")
    host: str = Field(LOOPBACK, description="Address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="Its port; 0 is any.")
    workers: int = Field(1, ge=1, le=256, description="Processes, one a core.")
    queue: int = Field(256, ge=1, description="Calls that a worker holds, before it answers 503.")
    follow: float = Field(5, ge=0.05, le=86400, description="Seconds between looks for a new run or catalogue.")
    drain: float = Field(
        0, ge=0, le=3600, description="Seconds to go on answering after SIGTERM, while /ready says 503."
    )
    recall: float = Field(
        0.95,
        ge=0.5,
        le=1,
        description="Share of an exact top ten that a large search is tuned to find; 1 searches exactly.",
    )
    token_file: str | None = Field(
        None, title="FILE", description="File that holds the bearer token (default: one that it makes)."
    )
    tls_cert: str | None = Field(None, title="FILE", description="Serve HTTPS with the certificate in this PEM file.")
    tls_key: str | None = Field(None, title="FILE", description="PEM file of that certificate's key.")
    tls_ca: str | None = Field(
        None, title="FILE", description="Refuse clients that have no certificate from this authority."
    )
    run_id: str | None = Field(None, description="Serve this run, and not whichever is live.")
