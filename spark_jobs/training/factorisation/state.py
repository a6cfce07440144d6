"""The model as rows of a DataFrame, by the user's ids: out of the shards and the table, and back into them."""

import math
import pickle
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import BinaryType, StructField, StructType

from psembed.learning.factorisation.recipe import RECIPE, FactorisationPlan
from psembed.learning.factorisation.shard import Shard
from psembed.psserver.arrays import blocks
from psembed.psserver.client.tables import Table
from psembed.spark_jobs.engine.caching import kept
from psembed.spark_jobs.engine.tasks import Batches, TierLink, run_on_partitions
from psembed.spark_jobs.training.checkpoints import Checkpoint
from psembed.spark_jobs.training.factorisation.ratings import Ratings
from psembed.spark_jobs.vectors.columns import binary_column, binary_matrix, vector_column

SHARD_FIELDS = "shards binary, noise double"
_NAMES = ["id", "type", "fingerprint"]
_COLUMNS = [*_NAMES, "factors", "history"]  # the last two are little-endian float32, a value for each column of a row


def make_shards(
    ratings: Ratings, waves: int, lanes: int, plan: FactorisationPlan, saved: Checkpoint | None, cached: ExitStack
) -> list[DataFrame]:
    """For each wave, `lanes` partitions with a row of `SHARD_FIELDS` each. A lost one is made again just as it was."""
    users = ratings.by_user().select("key.id", "key.type", "fingerprint", "ratings")
    if saved:
        users = users.join(saved.rows.drop("fingerprint"), ["id", "type"])
    noise = saved.cursor["noise"] if saved else 1.0

    def build(batches: Batches) -> Batches:
        shards = []
        if held := list(batches):
            table = pa.Table.from_batches(held)
            lists = table["ratings"].combine_chunks()
            shard = Shard.deal(table.select(_NAMES), lists.value_parent_indices().to_numpy(), lists.flatten(), plan)
            if "factors" in table.column_names:
                shard.users[:], shard.history[:] = binary_matrix(table["factors"]), binary_matrix(table["history"])
            shard.noise = noise
            shards.append(shard)
        yield shard_row(shards)

    users, number = kept(users, cached) if waves > 1 else users, F.pmod(F.hash("id"), F.lit(waves * lanes))
    own = (users.where(number.between(wave * lanes, (wave + 1) * lanes - 1)) for wave in range(waves))
    dealt = (rows.repartition(lanes, "id").sortWithinPartitions("type", "id") for rows in own)
    return [kept(rows.mapInArrow(build, SHARD_FIELDS), cached) for rows in dealt]


def shard_row(shards: list[Shard]) -> pa.RecordBatch:
    """`shards` has one, or none where a lane has no user."""
    noise = pa.array([float(shards[0].noise) if shards else None], pa.float64())
    return pa.RecordBatch.from_pydict({"shards": [pickle.dumps(shards)], "noise": noise})


def shards_in(batches: Batches) -> list[Shard]:
    return [shard for batch in batches for row in batch["shards"] for shard in pickle.loads(row.as_buffer())]


def load_items(ratings: Ratings, saved: DataFrame, link: TierLink, store: str) -> None:
    def load(batches: Batches) -> None:
        with link.connect() as tier:
            table = Table(tier, store)
            for batch in batches:
                keys = batch["index"].to_numpy()
                table.write(keys, binary_matrix(batch["factors"]))
                table.write(keys, np.maximum(binary_matrix(batch["history"]) - RECIPE.first_history, 0), state=True)

    items = ratings.items.table.select(*ratings.items.key_columns, "index")
    run_on_partitions(saved.join(items, ["id", "type"]).sortWithinPartitions("index"), load)


def model_state(ratings: Ratings, shards: DataFrame, link: TierLink, store: str) -> DataFrame:
    """A row for each user and item, with all that training needs to go on."""
    items = ratings.items.table.select(*ratings.items.key_columns, "fingerprint", "index")
    names = [StructField(name, items.schema[name].dataType) for name in _NAMES]
    schema = StructType(names).add("factors", BinaryType()).add("history", BinaryType())

    def user_rows(batches: Batches) -> Batches:
        for shard in shards_in(batches):
            for block in blocks(len(shard.users), 8 * shard.users.shape[1]):
                named = [column.combine_chunks() for column in shard.names[block].columns]
                columns = [*named, binary_column(shard.users[block]), binary_column(shard.history[block])]
                yield pa.RecordBatch.from_arrays(columns, _COLUMNS)

    def item_rows(batches: Batches) -> Batches:
        with link.connect() as tier:
            table = Table(tier, store)
            for batch in batches:
                for block in blocks(len(batch), 2 * table.width):
                    keys = batch[block]["index"].to_numpy()
                    columns = (
                        binary_column(table.read(keys)),
                        binary_column(table.read(keys, state=True) + RECIPE.first_history),
                    )
                    yield pa.RecordBatch.from_arrays([*batch[block].select(_NAMES).columns, *columns], _COLUMNS)

    users = shards.mapInArrow(user_rows, schema)
    return users.union(items.sortWithinPartitions("index").mapInArrow(item_rows, schema))


def fold(rows: np.ndarray, is_item: np.ndarray, mean: float, scale: float) -> np.ndarray:
    """Vectors one column wider than the rows, such that a user's times an item's is the rating on its own scale.

    A user is (factors, mean + bias, 1) and an item is (factors, 1, bias).
    """
    bias = rows[:, 0] * scale
    ends = np.where(is_item, 1, mean + bias), np.where(is_item, bias, 1)
    return np.column_stack([rows[:, 1:] * math.sqrt(scale), *ends]).astype(np.float32)


def embeddings(ratings: Ratings, state: DataFrame) -> DataFrame:
    """`id`, `type` and `vector`."""
    mean, scale = ratings.mean, ratings.scale

    def vectors(batches: Batches) -> Batches:
        for batch in batches:
            folded = fold(binary_matrix(batch["factors"]), batch["is_item"].to_numpy(False), mean, scale)
            yield pa.RecordBatch.from_arrays(
                [batch["id"], batch["type"], vector_column(folded)], ["id", "type", "vector"]
            )

    rows = state.select("id", "type", "factors", F.col("type").isin(*ratings.items.by_type).alias("is_item"))
    return rows.mapInArrow(
        vectors, f"id {state.schema['id'].dataType.simpleString()}, type string, vector array<float>"
    )
