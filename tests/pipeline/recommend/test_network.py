from itertools import chain, pairwise

import numpy as np
import pytest

from psembed.pipeline.ranges import Lists
from psembed.pipeline.recommend.network import Examples, Packed, RankerNetwork, fit, gradient, mean_of


def random_examples(random, sizes, width):
    rows = Lists.sized(sizes, random.normal(size=(sum(sizes), width)).astype(np.float32))
    wanted = (random.random(sum(sizes)) < 0.2) | (rows.positions == 0)
    return Examples(rows, wanted, random.random(sum(sizes), np.float32))


@pytest.mark.parametrize("widths", [(3, 5, 4, 1), (21, 33, 17, 1), (8, 1)])
def test_the_gradient_is_that_of_the_softmax_loss(widths):
    random = np.random.default_rng(0)
    layers = [(random.normal(0, ins**-0.5, (ins, outs)), random.normal(size=outs)) for ins, outs in pairwise(widths)]
    rows, wanted, offsets = examples = random_examples(random, [2, 13, 1, 4, 3], widths[0])
    sources = np.array([1, 4, 2, 0, 4])

    def loss():
        scores = rows.values
        for number, (weights, biases) in enumerate(layers):
            scores = (np.maximum(scores, 0) if number else scores) @ weights + biases
        parts = zip(*(np.split(each, rows.starts[1:-1]) for each in (scores[:, 0] + offsets, wanted)), strict=True)
        return np.array([np.logaddexp.reduce(own) - own[marked].mean() for own, marked in parts])[sources].sum()

    expected = [(np.empty_like(weights), np.empty_like(biases)) for weights, biases in layers]
    for values, slopes in zip(chain(*layers), chain(*expected), strict=True):
        for place in np.ndindex(values.shape):
            before = loss()
            values[place] += 1e-8
            slopes[place] = (loss() - before) / 1e-8
    np.testing.assert_allclose(gradient(Packed.of(layers), examples, sources), Packed.of(expected).values, atol=1e-4)


def test_a_fit_has_the_same_bits_on_any_number_of_threads():
    one, three = (fit(random_examples(np.random.default_rng(0), [7, 12] * 50, 5), threads=count) for count in (1, 3))
    for own, other in zip(chain(*one.layers), chain(*three.layers), strict=True):
        np.testing.assert_array_equal(own, other)


def test_a_fit_learns_a_rule_that_no_blend_can_and_ignores_what_never_varied():
    def sources(count, seed):
        rows = np.random.default_rng(seed).normal(size=(count, 10, 3)).astype(np.float32) * [1, 50, 0] + [0, 200, 7]
        return rows.astype(np.float32), np.argmax(rows[..., 0] * (rows[..., 1] - 200), axis=1)

    (rows, best), (unseen, right) = sources(3000, 0), sources(300, 1)
    network = fit(
        Examples(
            Lists.sized([10] * 3000, rows.reshape(-1, 3)),
            np.eye(10, dtype=bool)[best].ravel(),
            np.zeros(30_000, np.float32),
        )
    )
    scores = network(unseen.reshape(-1, 3))
    assert np.mean(scores.reshape(-1, 10).argmax(axis=1) == right) > 0.85
    np.testing.assert_array_equal(network(unseen.reshape(-1, 3) + np.float32([0, 0, 100])), scores)


def test_networks_joined_into_one_give_their_mean_score_as_numpy_does():
    random, bound = np.random.default_rng(0), np.full(5, 1, np.float32)
    rows = random.normal(size=(21, 5)).astype(np.float32)
    members = [
        [(random.normal(size=shape), random.normal(size=shape[1])) for shape in ((5, 20), (20, 3), (3, 1))]
        for _ in range(3)
    ]

    def scores(layers):
        values = rows.clip(-1, 1)
        for number, (weights, biases) in enumerate(layers):
            values = (np.maximum(values, 0) if number else values) @ weights + biases
        return values[:, 0]

    expected = np.mean([scores(layers) for layers in members], axis=0)
    np.testing.assert_allclose(RankerNetwork(-bound, bound, mean_of(members))(rows), expected, atol=1e-4)
