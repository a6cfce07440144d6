"""What a run has stored for placing new nodes. `infer` and `load` both read it here."""

import numpy as np

from psembed.learning.features.saved import FeatureModel, from_json
from psembed.learning.inference import Placer
from psembed.runs.layout import FEATURE_MODEL
from psembed.runs.reader import RunReader


def feature_model(run: RunReader) -> FeatureModel:
    """Empty if the run was made without features."""
    if not run.manifest.holds(FEATURE_MODEL):
        return {}
    file = run.table_folder(FEATURE_MODEL)
    return from_json(file.read(), str(file))


def placer_for(run: RunReader, model: FeatureModel, samples: dict[str | None, np.ndarray]) -> Placer:
    manifest, report = run.manifest, run.report
    deviation = (report.ratings or {}).get("deviation", 1)
    return Placer(
        manifest.infers_by,
        list(manifest.vectors),
        samples,
        {kind: one.predictor for kind, one in model.items()},
        report.training.two_sided,
        manifest.config.get("popularity", 0),
        max(report.training.held_out_rmse or deviation, deviation / 100),
    )
