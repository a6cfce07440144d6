"""Predicts every node's targets from the labelled nodes', by ridge regressions and sweeps over stores on the tier.

The prediction has two parts. Regressions say what nodes with like vectors or the same neighbours have. The other part
is a free row for each node, which minimises the task's loss and the graph's together:

    sum over labelled nodes of trust * |target - regressions - row|^2
    + stiffness * (sum over edges of |row - other row|^2 + leak * sum over nodes of degree * |row|^2)

A labelled node is given what is predicted without its own label, as any other node is. Otherwise a classifier that is
later fitted on the same labels would find them in the vectors, and trust the vectors too much. So each fold of the
labelled nodes has rows of its own, which train on the other folds.

One regression is on kernels, through landmarks (Nyström). The other is on nodes' own rows of the adjacency matrix,
where an entry is divided by the root of its neighbour's degree, since a shared hub says little. It gives each
neighbour a row of weights, so a node's prediction is a product with its list.

No sweep reads the rows that it writes, so a task may run twice.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import nnls
from scipy.sparse import csr_array

from psembed.pipeline.tune import TuningRecipe
from psembed.psserver.arrays import blocks, unit_rows
from psembed.psserver.client import Tier
from psembed.psserver.client.graph import GraphClient, neighbour_means
from psembed.psserver.client.slices import SlicesClient, U, V
from psembed.spark_jobs.training.propagation import IndexSweep

LEAST_EVIDENCE = 2.5  # standard errors by which a prediction agrees with the targets

_BEFORE = 4  # columns of the store of targets before the targets themselves


class NodeExamples(NamedTuple):
    """Some nodes' examples, end to end."""

    counts: np.ndarray
    others: np.ndarray  # a class's number, or the index of the pair's other node
    labels: np.ndarray  # of a pair: 0 or 1

    @property
    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.counts)), self.counts)


class NodeTargets(NamedTuple):
    """Each has a row for each node."""

    examples: np.ndarray  # that its values are the mean of
    noise: np.ndarray  # for each of up to two blocks, an estimate of that mean's squared error
    values: np.ndarray


def class_rows(examples: NodeExamples, classes: int) -> np.ndarray:
    """1 for each of a node's most frequent classes, and less for a rarer one."""
    rows = np.zeros((len(examples.counts), classes), np.float32)
    np.add.at(rows, (examples.owners, examples.others), 1)
    return rows / rows.max(axis=1, keepdims=True).clip(1)


@dataclass(frozen=True)
class ClassTask:
    """A vector moves along one direction for each class, by that class's probability."""

    shares: np.ndarray  # of the labelled nodes that have each class
    directions: np.ndarray

    @classmethod
    def of(cls, vectors: np.ndarray, rows: np.ndarray, recipe: TuningRecipe) -> Self:
        """From some nodes' `class_rows`. The directions are the orthogonal ones nearest to a linear model's."""
        shares = rows.mean(axis=0)
        centred = vectors - vectors.mean(axis=0)
        weights = np.linalg.solve(centred.T @ centred + np.eye(centred.shape[1]), centred.T @ (rows - shares))
        left, _, right = np.linalg.svd(weights.T, full_matrices=False)
        return cls(shares, (recipe.class_shift * left @ right).astype(np.float32))

    @property
    def blocks(self) -> list[slice]:
        """The targets' columns, in groups that share a penalty and a weight."""
        return [slice(0, len(self.shares))]

    def targets(self, vectors: SlicesClient, examples: NodeExamples) -> NodeTargets:
        values = class_rows(examples, len(self.shares)) - self.shares
        return NodeTargets(np.minimum(examples.counts, 1), np.zeros((len(values), 2)), values)

    def shift(self, predicted: np.ndarray) -> np.ndarray:
        """Least squares gives a little of every class, so the largest are raised: more so if a node has only one."""
        scores = (self.shares + predicted).clip(1e-6) ** (4 if self.shares.sum() < 1.01 else 2)
        return scores / scores.sum(axis=1, keepdims=True) @ self.directions


@dataclass(frozen=True)
class PairTask:
    """The targets are the slope of the pairs' loss: by a bias of the node, and by its vector in a dot product.

    So a vector moves towards its partners in positive pairs and away from the others. The bias goes along the direction
    that the vectors use least.
    """

    rate: float  # the share of positive pairs
    directions: np.ndarray  # the bias's, and then those in which partners are described
    recipe: TuningRecipe

    @classmethod
    def of(cls, vectors: np.ndarray, rate: float, recipe: TuningRecipe) -> Self:
        centred = (vectors - vectors.mean(axis=0)).astype(np.float64)
        principal = np.linalg.eigh(centred.T @ centred)[1].T[::-1].astype(np.float32)  # a row each, the strongest first
        return cls(rate, np.roll(principal, 1, axis=0)[: 1 + recipe.partner_columns], recipe)

    @property
    def blocks(self) -> list[slice]:
        return [slice(0, 1), slice(1, len(self.directions))]

    def targets(self, vectors: SlicesClient, examples: NodeExamples) -> NodeTargets:
        """A node's examples are in random order, so the difference of every other one from the next is all noise."""

        def summed(errors: np.ndarray) -> np.ndarray:
            partners = vectors.multiply(examples.counts, examples.others, errors, v=0) @ self.directions[1:].T
            return np.c_[np.bincount(examples.owners, errors, len(examples.counts)), partners]

        errors = (examples.labels - self.rate) / (self.rate * (1 - self.rate)) / examples.counts[examples.owners]
        squares = np.square(summed(errors * (-1) ** np.arange(len(errors))))
        return NodeTargets(examples.counts, np.c_[squares[:, 0], squares[:, 1:].sum(axis=1)], summed(errors))

    def shift(self, predicted: np.ndarray) -> np.ndarray:
        bias = self.recipe.odds_shift * predicted[:, :1]
        partners = self.recipe.partner_shift * predicted[:, 1:]
        return np.c_[bias.clip(-self.recipe.length, self.recipe.length), partners] @ self.directions


class KernelInputs(NamedTuple):
    """What the kernels see of some nodes."""

    vectors: np.ndarray  # [node, (the run's, the smoothed), column], each of length 1
    degrees: np.ndarray
    types: np.ndarray

    def take(self, count: int) -> "KernelInputs":
        return KernelInputs(*(part[:count] for part in self))


@dataclass(frozen=True)
class Kernels:
    landmarks: KernelInputs
    recipe: TuningRecipe
    weights: list[np.ndarray]  # for each kernel, a row for each feature
    intercept: np.ndarray
    other_share: np.ndarray  # for each column

    def predict(self, nodes: KernelInputs, other: np.ndarray) -> np.ndarray:
        parts = (_features(nodes, self.landmarks, k, self.recipe) @ own for k, own in enumerate(self.weights))
        return sum(parts, self.intercept + self.other_share * other)


def fit_kernels(
    nodes: KernelInputs,
    targets: np.ndarray,
    trust: np.ndarray,
    other: np.ndarray,
    blocks: list[slice],
    recipe: TuningRecipe,
) -> tuple[Kernels, np.ndarray]:
    """The best mix of the kernels and an `other` prediction, and its leave-one-out predictions.

    The nodes are in random order, and `trust` is the weight of each.
    """
    landmarks = nodes.take(recipe.landmarks)
    weights = []
    centres = []
    left_out = []
    for kernel in range(len(recipe.sharpness)):
        features = _features(nodes, landmarks, kernel, recipe)
        centres.append(np.average(features, axis=0, weights=trust).astype(np.float32))
        basis = _whitening(features[: recipe.landmarks, :-1])
        own, predicted = _ridge((features - centres[-1]) @ basis, targets, trust, blocks, recipe.penalties)
        weights.append(basis @ own)
        left_out.append(predicted)
    shares = np.zeros((len(left_out) + 1, targets.shape[1]), np.float32)
    for block in blocks:
        shares[:, block] = best_mix([one[:, block] for one in (*left_out, other)], targets[:, block], trust)[:, None]
    weights = [share * own for share, own in zip(shares, weights, strict=False)]
    intercept = -np.sum([centre @ own for centre, own in zip(centres, weights, strict=True)], axis=0)
    mixed = np.einsum("kc,knc->nc", shares, np.stack([*left_out, other]))
    return Kernels(landmarks, recipe, weights, intercept, shares[-1]), mixed


def best_mix(predictions: list[np.ndarray], targets: np.ndarray, trust: np.ndarray) -> np.ndarray:
    """The weights, none below 0, whose sum of the predictions is nearest to the targets. All 0 if it may be chance."""
    root = np.sqrt(trust)[:, None]
    columns = np.stack([(root * one).ravel() for one in predictions], axis=1)
    # The extra rows keep a prediction that is all but zero from being blown up to fit noise.
    ridge = 0.01 * np.linalg.norm(root * targets) * np.eye(len(predictions))
    weights = nnls(np.r_[columns, ridge], np.r_[(root * targets).ravel(), np.zeros(len(ridge))])[0]
    agreements = ((columns @ weights).reshape(targets.shape) * root * targets).sum(axis=1)
    return weights * (agreements.sum() > LEAST_EVIDENCE * np.linalg.norm(agreements))


def _features(nodes: KernelInputs, landmarks: KernelInputs, kernel: int, recipe: TuningRecipe) -> np.ndarray:
    """exp(sharpness * (cosine - 1)) to each landmark, halved for one of another type, and then the degree."""
    likeness = np.exp(recipe.sharpness[kernel] * (nodes.vectors[:, kernel] @ landmarks.vectors[:, kernel].T - 1))
    likeness[nodes.types[:, None] != landmarks.types] /= 2
    return np.c_[likeness, (recipe.degree_scale * np.log(nodes.degrees)).astype(np.float32)]


def _whitening(among_landmarks: np.ndarray) -> np.ndarray:
    """Takes features to where their dot product is the kernel. The degree stays as it is."""
    values, vectors = np.linalg.eigh(among_landmarks.astype(np.float64))
    kept = values > 1e-6 * values[-1]
    basis = np.pad(vectors[:, kept] / np.sqrt(values[kept]), (0, 1)).astype(np.float32)
    basis[-1, -1] = 1
    return basis


def _ridge(
    features: np.ndarray, targets: np.ndarray, trust: np.ndarray, blocks: list[slice], penalties: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The weights, and the leave-one-out predictions: (fitted - leverage * target) / (1 - leverage)."""
    trust = trust[:, None].astype(np.float32)
    values, vectors = np.linalg.eigh((trust * features).T @ features)
    turned = features @ vectors
    moments = turned.T @ (trust * targets)
    squares = trust * np.square(turned)
    weights = np.zeros_like(moments)
    predicted = np.zeros_like(targets)
    for block in blocks:
        least = np.inf
        for penalty in penalties:
            inverse = 1 / (values.clip(0) + penalty)[:, None]
            leverage = squares @ inverse
            own = inverse * moments[:, block]
            guess = (turned @ own - leverage * targets[:, block]) / (1 - leverage)
            if (error := (trust * np.square(guess - targets[:, block])).sum()) < least:
                least = error
                weights[:, block] = own
                predicted[:, block] = guess
    return vectors @ weights, predicted


class Stores(NamedTuple):
    graph: str
    vectors: str  # U has the run's, with length 1
    smoothed: str  # U and V in turn
    targets: str  # U has the degree and the `Targets`; V has the regressions' prediction of their values
    rows: str  # U has the weights of neighbours at first; then U and V in turn have the free rows of each fold


def store_widths(dim: int, columns: int, recipe: TuningRecipe) -> dict[str, int]:
    """Of the stores that tuning adds to a graph and its vectors, for so many `columns` of targets."""
    return {"smoothed": dim, "targets": _BEFORE + columns, "rows": recipe.folds * columns}


class _Known(NamedTuple):
    degrees: np.ndarray  # each of these has a row for each node
    examples: np.ndarray
    noise: np.ndarray
    targets: np.ndarray
    predicted: np.ndarray


@dataclass(frozen=True)
class Tuner:
    stores: Stores
    task: ClassTask | PairTask
    type_ends: np.ndarray  # where each type's indexes end
    recipe: TuningRecipe
    # For each column, once it is trained: the weight of the free rows, and of each further example of the node's own.
    row_weights: np.ndarray | float = 0
    own_weights: np.ndarray | float = 0
    mean_shift: np.ndarray | float = 0  # which says nothing of any node, and is taken off

    def load(self, tier: Tier, nodes: np.ndarray, degrees: np.ndarray, examples: NodeExamples) -> None:
        """Every node is loaded, though it may have no example."""
        targets = self.task.targets(SlicesClient(tier, self.stores.vectors), examples)
        SlicesClient(tier, self.stores.targets).write_matrix(nodes, U, np.column_stack([degrees, *targets]))
        self._write_neighbours(tier, nodes, degrees, 0 * targets.values)

    def trained(self, tier: Tier, sweep: IndexSweep, sample: np.ndarray) -> Self:
        """`sample` has labelled nodes in random order."""
        recipe = self.recipe
        count = self.type_ends[-1]
        centre = sweep(self._sum) / self.type_ends[-1]
        for step in range(recipe.smoothing_steps):
            centre = sweep(partial(self._smooth, step, centre)) / count
        known = self._known(tier, sample)
        trust = self._trust(known.examples)[:, 0]
        other = self._fit_neighbourhoods(tier, sample, known.targets, trust)
        described = self._described(tier, sample)
        kernels, left_out = fit_kernels(described, known.targets, trust, other, self.task.blocks, recipe)
        sweep(partial(self._predict, kernels))
        self._write_predicted(tier, sample, left_out)
        for step in range(recipe.graph_steps):
            sweep(partial(self._relax, step))
        rows = self._rows(tier, sample, known)
        rest = known.targets - left_out
        weights, own = np.zeros((2, rest.shape[1]), np.float32)
        for block, noise in zip(self.task.blocks, known.noise.T, strict=False):
            weights[block] = best_mix([rows[:, block]], rest[:, block], trust)[0]
            errors = np.square(rest - weights * rows)[:, block].sum(axis=1)
            own[block] = _signal_to_noise(errors, noise, known.examples[:, 0], trust)
        weighted = replace(self, row_weights=weights, own_weights=own)
        return replace(weighted, mean_shift=weighted._shift(tier, sample).mean(axis=0))

    def frozen(self, tier: Tier, nodes: np.ndarray) -> np.ndarray:
        return self.recipe.length * SlicesClient(tier, self.stores.vectors).read_matrix(nodes, U)

    def tuned(self, tier: Tier, nodes: np.ndarray) -> np.ndarray:
        moved = self.frozen(tier, nodes) + self._shift(tier, nodes) - self.mean_shift
        return (self.recipe.length * unit_rows(moved)).astype(np.float32)

    def _shift(self, tier: Tier, nodes: np.ndarray) -> np.ndarray:
        """A node with several examples also goes by its own, as far as the sample showed that to help."""
        known = self._known(tier, nodes)
        predicted = known.predicted + self.row_weights * self._rows(tier, nodes, known)
        odds = (known.examples - 1).clip(0) * self.own_weights
        return self.task.shift(predicted + odds / (odds + 1) * (known.targets - predicted))

    def _sum(self, tier: Tier, nodes: np.ndarray) -> np.ndarray:
        return SlicesClient(tier, self.stores.vectors).read_matrix(nodes, U).sum(axis=0, dtype=np.float64)

    def _smooth(self, step: int, centre: np.ndarray, tier: Tier, nodes: np.ndarray) -> np.ndarray:
        """A row becomes the direction of itself plus its neighbours' mean, both less the mean of all rows."""
        source, read = (self.stores.smoothed, _written(step - 1)) if step else (self.stores.vectors, U)
        own = SlicesClient(tier, source).read_matrix(nodes, read)
        rows = unit_rows(own + self._means(tier, source, read, nodes) - 2 * centre.astype(np.float32))
        SlicesClient(tier, self.stores.smoothed).write_matrix(nodes, _written(step), rows)
        return rows.sum(axis=0, dtype=np.float64)

    def _fit_neighbourhoods(self, tier: Tier, sample: np.ndarray, targets: np.ndarray, trust: np.ndarray) -> np.ndarray:
        """Stores the weights, and returns what they predict for each node without its own targets.

        Of a long list it takes the end, which has the neighbours of the least degree.
        """
        nodes = sample[: self.recipe.neighbourhoods]
        count = len(nodes)
        pieces = []
        for lists in GraphClient(tier, self.stores.graph).lists(nodes):
            from_end = np.repeat(lists.counts.cumsum(), lists.counts) - np.arange(len(lists.shares))
            kept = from_end <= self.recipe.most_neighbours
            pieces.append((np.repeat(lists.positions, lists.counts)[kept], lists.neighbours[kept], lists.shares[kept]))
        owners, entries, shares = map(np.concatenate, zip(*pieces, strict=True))
        neighbours, places = np.unique(entries, return_inverse=True)
        parts = list(blocks(len(neighbours), targets.shape[1]))
        degrees = np.concatenate([self._degrees(tier, neighbours[part]) for part in parts])
        squares = np.bincount(owners, shares / degrees[places], count) / self._degrees(tier, nodes)
        values = shares / np.sqrt(degrees[places] * squares[owners]).clip(1e-30)
        rows = csr_array((values.astype(np.float32), (places, owners)), (len(neighbours), count))
        system = (rows.T @ rows).toarray()
        system[np.diag_indices(count)] += self.recipe.neighbourhood_penalty / trust[:count]
        inverse = np.linalg.inv(system)
        duals = inverse @ targets[:count]
        for part in parts:
            self._write_neighbours(tier, neighbours[part], degrees[part], rows[part] @ duals)
        left_out = targets[:count] - duals / np.diag(inverse)[:, None]
        return np.r_[left_out, self._by_neighbours(tier, sample[count:])]

    def _write_neighbours(self, tier: Tier, nodes: np.ndarray, degrees: np.ndarray, weights: np.ndarray) -> None:
        """In the form whose mean over a node's list gives its prediction."""
        rows = np.c_[1 / degrees, weights / np.sqrt(degrees)[:, None]]
        store = SlicesClient(tier, self.stores.rows)
        store.write_matrix(nodes, U, np.pad(rows, ((0, 0), (0, store.dim - rows.shape[1]))))

    def _by_neighbours(self, tier: Tier, nodes: np.ndarray) -> np.ndarray:
        means = self._means(tier, self.stores.rows, U, nodes)[:, : 1 + self.task.blocks[-1].stop]
        return means[:, 1:] * np.sqrt(self._degrees(tier, nodes)[:, None] / means[:, :1])

    def _predict(self, kernels: Kernels, tier: Tier, nodes: np.ndarray) -> int:
        predicted = kernels.predict(self._described(tier, nodes), self._by_neighbours(tier, nodes))
        self._write_predicted(tier, nodes, predicted)
        return len(nodes)

    def _relax(self, step: int, tier: Tier, nodes: np.ndarray) -> int:
        """One step of Jacobi's method: each row becomes the best one, given its neighbours' rows."""
        known = self._known(tier, nodes)
        recipe = self.recipe
        trust = (self._trust(known.examples) * ~self._own_fold(nodes))[:, :, None]
        sums = trust * (known.targets - known.predicted)[:, None]
        pull = recipe.stiffness * known.degrees[:, None]
        if step:
            sums += pull * self._means(tier, self.stores.rows, _written(step - 1), nodes).reshape(sums.shape)
        rows = sums / (trust + pull * (1 + recipe.leak))
        SlicesClient(tier, self.stores.rows).write_matrix(nodes, _written(step), rows.reshape(len(nodes), -1))
        return len(nodes)

    def _rows(self, tier: Tier, nodes: np.ndarray, known: _Known) -> np.ndarray:
        """That of its own fold for a labelled node, and the folds' mean for another."""
        rows = SlicesClient(tier, self.stores.rows).read_matrix(nodes, _written(self.recipe.graph_steps - 1))
        rows = rows.reshape(len(nodes), self.recipe.folds, -1)
        return np.where(known.examples > 0, rows[self._own_fold(nodes)], rows.mean(axis=1))

    def _own_fold(self, nodes: np.ndarray) -> np.ndarray:
        return nodes[:, None] % self.recipe.folds == np.arange(self.recipe.folds)

    def _trust(self, examples: np.ndarray) -> np.ndarray:
        """It levels off, since even the true mean of a node differs from that of the nodes around it."""
        return examples / (1 + (examples - 1).clip(0) / self.recipe.most_trust)

    def _means(self, tier: Tier, store: str, matrix: int, nodes: np.ndarray) -> np.ndarray:
        graph = GraphClient(tier, self.stores.graph)
        return neighbour_means(graph, SlicesClient(tier, store), nodes, matrix == U, matrix == V)

    def _known(self, tier: Tier, nodes: np.ndarray) -> _Known:
        values = SlicesClient(tier, self.stores.targets).read(nodes)[0]
        return _Known._make([*np.split(values[:, U], [1, 2, _BEFORE], axis=1), values[:, V, _BEFORE:]])

    def _write_predicted(self, tier: Tier, nodes: np.ndarray, predicted: np.ndarray) -> None:
        SlicesClient(tier, self.stores.targets).write_matrix(nodes, V, np.pad(predicted, ((0, 0), (_BEFORE, 0))))

    def _described(self, tier: Tier, nodes: np.ndarray) -> KernelInputs:
        places = (self.stores.vectors, U), (self.stores.smoothed, _written(self.recipe.smoothing_steps - 1))
        vectors = np.stack([SlicesClient(tier, store).read_matrix(nodes, matrix) for store, matrix in places], axis=1)
        return KernelInputs(vectors, self._degrees(tier, nodes), np.searchsorted(self.type_ends, nodes, "right"))

    def _degrees(self, tier: Tier, nodes: np.ndarray) -> np.ndarray:
        return SlicesClient(tier, self.stores.targets).read_matrix(nodes, U)[:, 0].copy()


def _signal_to_noise(errors: np.ndarray, noise: np.ndarray, examples: np.ndarray, trust: np.ndarray) -> float:
    """The variance between nodes that their noise does not explain, less two standard errors, over one example's."""
    several = examples > 1
    if not noise[several].any():
        return 0.0
    excess = (errors - noise)[several]
    shares = trust[several] / trust[several].sum()
    sure = shares @ excess - 2 * np.linalg.norm(shares * excess)
    return max(0.0, float(sure / np.mean((noise * examples)[several])))


def _written(step: int) -> int:
    return (U, V)[step % 2]
