"""A labelled graph before and after a simulated change, and the scores that compare a refresh with a cold run."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.scoring import micro_f1_across

NEW_EDGES, NEW_NODES, REWIRED, HELD = 0.05, 0.01, 0.02, 0.25


@dataclass
class Nights:
    """Nodes are numbered from 0. A rewired node has taken the labels of its new community."""

    before: np.ndarray
    tonight: np.ndarray
    labels_before: np.ndarray
    labels: np.ndarray
    new: np.ndarray
    rewired: np.ndarray
    held: dict[str, np.ndarray]  # edges from the new and the rewired nodes, held out of both graphs

    @classmethod
    def of(cls, folder: Path, seed: int = 0) -> "Nights":
        random, pairs = np.random.default_rng(seed), pd.read_csv(folder / "labels.tsv.gz", sep="\t")
        table = pd.crosstab(pairs["node"], pairs["label"]) > 0
        edges = np.stack(
            [table.index.get_indexer(end) for end in pd.read_csv(folder / "edges.tsv.gz", sep="\t").T.values], 1
        )
        edges, labels, count = edges[edges[:, 0] != edges[:, 1]], table.to_numpy(), len(table)
        new, rewired, _ = np.split(
            random.permutation(count), [int(NEW_NODES * count), int((NEW_NODES + REWIRED) * count)]
        )
        before = edges[~np.isin(edges, new).any(axis=1) & (random.random(len(edges)) > NEW_EDGES / (1 + NEW_EDGES))]
        kept, moved = edges[~np.isin(edges, rewired).any(axis=1)], labels.copy()
        degrees, arcs = np.bincount(edges.ravel(), minlength=count), np.r_[kept, kept[:, ::-1]]
        added = []
        for node in rewired:  # keeps its degree, with neighbours drawn from another community's adjacency lists
            label = random.choice(np.flatnonzero(~labels[node]))
            pool = arcs[labels[arcs[:, 0], label] & labels[arcs[:, 1], label], 1]
            pool = pool if len(pool) else arcs[labels[arcs[:, 0], label], 1]
            added += [(node, other) for other in np.unique(random.choice(pool, degrees[node]))]
            moved[node] = np.arange(labels.shape[1]) == label
        tonight, held = np.r_[kept, added], {}
        for name, nodes in ("rewired", rewired), ("new", new):
            tonight = np.where(np.isin(tonight[:, 1:], nodes), tonight[:, ::-1], tonight)
            chosen = np.isin(tonight[:, 0], nodes) & (random.random(len(tonight)) < HELD)
            held[name], tonight = tonight[chosen], tonight[~chosen]
        return cls(before, tonight, labels, moved, new, rewired, held)

    def scores(self, vectors: np.ndarray, earlier: np.ndarray | None = None) -> dict[str, float]:
        """`vectors` are from after the change and `earlier` from before it. A node with no vector has zeros."""
        figures = {"micro_f1": micro_f1_across((vectors, self.labels), (vectors, self.labels))}
        figures |= {f"auc_{name}": edge_auc(vectors, edges, self.tonight) for name, edges in self.held.items()}
        if earlier is not None:
            old = vectors.any(axis=1) & earlier.any(axis=1)
            first, second = (unit(matrix[old] - matrix[old].mean(axis=0)) for matrix in (earlier, vectors))
            figures["cosine"] = float((first * second).sum(axis=1).mean())
            fitted = earlier[old], self.labels_before[old]
            figures["old_classifier_then"] = micro_f1_across(fitted, fitted)
            figures["old_classifier_now"] = micro_f1_across(fitted, (vectors[old], self.labels[old]))
        return {name: round(value, 4) for name, value in figures.items()}


def unit(matrix: np.ndarray) -> np.ndarray:
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True).clip(1e-12)


def edge_auc(vectors: np.ndarray, edges: np.ndarray, known: np.ndarray, draws: int = 20) -> float:
    """AUC of the cosine on `edges`, against non-edges with targets drawn by degree. Isolated nodes are skipped."""
    edges, rows = edges[np.isin(edges, known).all(axis=1)], unit(vectors)
    others = np.c_[np.repeat(edges[:, 0], draws), np.random.default_rng(0).choice(known.ravel(), draws * len(edges))]
    taken = np.sort(np.r_[known, edges], axis=1) @ [len(vectors), 1]
    others = others[~np.isin(np.sort(others, axis=1) @ [len(vectors), 1], taken) & (others[:, 0] != others[:, 1])]
    pairs = np.r_[edges, others]
    return float(roc_auc_score(np.arange(len(pairs)) < len(edges), (rows[pairs[:, 0]] * rows[pairs[:, 1]]).sum(axis=1)))
