"""What the pipeline asks of an algorithm."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from pyspark.sql import DataFrame

from psembed.pipeline.embedding.context import Context
from psembed.pipeline.embedding.sizing import Requirements
from psembed.psserver.client.job import Job
from psembed.spark_jobs.training.checkpoints import Checkpoints


@dataclass(frozen=True)
class Model:
    """A trained model. Its tables may read from the tier, so they are written before the job ends."""

    embeddings: DataFrame
    state: DataFrame
    metric: str  # by which its vectors compare: "cosine" or "dot"
    training: dict[str, Any]  # for the report
    vectors: dict[str, str] = field(default_factory=lambda: {"vector": "node"})  # the role of each vector column
    warm: bool = False  # whether it started from `context.previous`; if not, a refresh rotates it onto that run's space
    turning: tuple[str, ...] = ("u", "v", "near")  # the columns of `state` that such a rotation turns too, if present
    cuts: tuple[int, ...] = ()  # the dimensions at which a vector's next part begins; it turns each part on its own


class Algorithm(Protocol):
    """Making one prepares the input in Spark, and touches no server.

    A class whose vectors are not meant to tell edges from non-edges sets `predicts_edges = False`. A refresh then
    holds out none.
    """

    facts: dict[str, Any]  # for the plan and the report: `nodes`, `edges`, `rows`, and whatever else it knows
    fingerprint: int  # of the prepared input

    def needs(self, servers: int, workers: int) -> Requirements: ...

    def train(self, context: Context, job: Job, needs: Requirements, checkpoints: Checkpoints) -> Model:
        """Load the stores and train. After a PartitionLostError it is called again, with a new job."""

    def release(self) -> None:
        """Free what it keeps in Spark."""
