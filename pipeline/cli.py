"""The `psembed` command."""

import click

from psembed.pipeline import console
from psembed.pipeline.commands import evaluation, models, runs, search, tier, upkeep


@click.group(
    commands=[
        runs.run,
        runs.refresh,
        runs.plan,
        runs.walk,
        runs.train,
        runs.export,
        runs.similar,
        search.lookalike,
        search.recommend,
        evaluation.evaluate,
        evaluation.split,
        upkeep.runs,
        upkeep.rollback,
        upkeep.prune,
        upkeep.erase,
        models.fit,
        models.predict,
        tier.coordinator,
        tier.server,
        tier.status,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="psembed")
def main() -> None:
    """Turn edge tables into node embeddings."""
    console.start_logging()
