"""Recall, NDCG and catalogue coverage of top-k recommendations. The first two follow the LightGCN paper."""

import math

import numpy as np
from pydantic import BaseModel


class TopScores(BaseModel):
    recall: float  # the mean over sources of the share of their test edges that were recommended
    recall_error: float  # the standard error of that mean
    ndcg: float
    coverage: float  # the share of the candidates that were recommended to any source


def top_scores(hits: np.ndarray, wanted: np.ndarray, picked: np.ndarray, candidates: int) -> TopScores:
    """`hits[source, rank - 1]` says whether that recommendation is a test edge, and is False where there is none.

    `wanted[source]` counts the source's test edges, at least 1. `picked` names the candidate of each recommendation.
    """
    top = hits.shape[1]
    recalls, gains = hits.sum(axis=1) / wanted, 1 / np.log2(np.arange(top) + 2)
    ideal = gains.cumsum()[np.minimum(wanted, top) - 1]
    return TopScores(
        recall=round(recalls.mean(), 4),
        recall_error=round(recalls.std() / math.sqrt(len(recalls)), 4),
        ndcg=round((hits @ gains / ideal).mean(), 4),
        coverage=round(len(np.unique(picked)) / candidates, 4),
    )
