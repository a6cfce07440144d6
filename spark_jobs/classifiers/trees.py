"""Gradient-boosted trees, fitted by xgboost.spark. The weights are the booster in XGBoost's own binary JSON."""

import logging

import numpy as np
import pyarrow as pa

from psembed.learning.classifiers.features import Features, Inputs
from psembed.learning.classifiers.networks import Weights
from psembed.spark_jobs.classifiers.learner import Learner, Scorer, TrainingData
from psembed.spark_jobs.classifiers.preparation import Part
from psembed.spark_jobs.engine.tasks import Batches
from psembed.spark_jobs.vectors.columns import vector_column

ROWS_A_WORKER = 5000  # at least, so that each has validation rows and more work than waiting
MAX_TREES, PATIENCE, PENALTY = 500, 15, 10.0


class Trees(Learner):
    to_fit = to_predict = "xgboost", "xgboost"

    def fit(self, data: TrainingData) -> Weights:
        from xgboost.spark import SparkXGBClassifier

        logging.getLogger("XGBoost-PySpark").setLevel(logging.ERROR)
        features = data.features

        def encode(batches: Batches) -> Batches:
            for batch in batches:
                validation = batch["part"].to_numpy() == Part.VALIDATION
                columns = [batch["label"], validation, vector_column(_matrix(features.encode(batch)))]
                yield pa.RecordBatch.from_arrays(columns, ["label", "validation", "features"])

        learner = SparkXGBClassifier(
            num_workers=max(1, min(data.workers, data.count // ROWS_A_WORKER)),
            force_repartition=True,
            validation_indicator_col="validation",
            feature_types=_types(features),
            n_estimators=MAX_TREES,
            early_stopping_rounds=PATIENCE,
            learning_rate=0.1,
            max_depth=5,
            max_bin=64,
            reg_lambda=PENALTY * data.regularisation,
            base_score=data.labels.rate,
            random_state=data.seed % 2**31,
            verbose=False,
        )
        rows = data.part(Part.TRAINING, Part.VALIDATION)
        booster = learner.fit(
            rows.mapInArrow(encode, "label float, validation boolean, features array<float>")
        ).get_booster()
        return {"booster": np.frombuffer(booster[: booster.best_iteration + 1].save_raw("ubj"), np.uint8)}

    def scorer(self, features: Features, weights: Weights) -> Scorer:
        import xgboost

        booster = xgboost.Booster({"nthread": 1}, model_file=bytearray(weights["booster"]))

        def logits(inputs: Inputs) -> np.ndarray:
            matrix = xgboost.DMatrix(
                _matrix(inputs), feature_types=_types(features), enable_categorical=True, nthread=1
            )
            return booster.predict(matrix, output_margin=True)

        return logits


def _matrix(inputs: Inputs) -> np.ndarray:
    return np.concatenate(inputs, axis=1, dtype=np.float32)


def _types(features: Features) -> list[str]:
    return ["q"] * features.width + ["c"] * len(features.sizes)
