"""A sampled softmax on the slices and the worker, against plain NumPy."""

import numpy as np
import pytest

from psembed.errors import InputError
from psembed.psserver.arrays import pack
from psembed.psserver.kernels import ranking
from psembed.psserver.specs import DRAWS, slice_columns
from psembed.psserver.stores.slices import SliceStore
from psembed.psserver.wire import slices_pb2 as pb
from psembed.psserver.wire.tier_pb2 import SlicesSpec, StoreSpec

OPENING = pb.OpenSession(window=1, range_size=1)
RATE, HISTORY = 0.02, 0.3


def stores_of(rows, slices):
    nodes, dim = rows.shape
    spec = StoreSpec(partitions=slices, slices=SlicesSpec(nodes=nodes, dim=dim))
    stores = [SliceStore(spec, index) for index in range(slices)]
    everyone, history = pack(range(nodes), np.int32), pack(np.full(2 * nodes, HISTORY), np.float32)
    for index, store in enumerate(stores):
        own = rows[:, slice_columns(dim, slices, index)]
        store.write(pb.Rows(nodes=everyone, values=pack(np.stack([own, -own], 1), np.float32), history=history))
        store.take_changed()
    return stores


def batch_of(nodes, lengths, each, count, temperature=0.1, **more):
    shape = pb.Softmax(targets=each, negatives=count, temperature=temperature)
    return pb.Batch(tokens=pack(nodes, np.int32), lengths=pack(lengths, np.uint16), softmax=shape, **more)


class Case:
    """A random batch on rows of very different lengths, of which the worker has made errors."""

    def __init__(self, seed, nodes, dim, slices, lengths, each, count, temperature=0.1, distinct=False):
        random, sources = np.random.default_rng(seed), sum(lengths)
        self.rows = (random.normal(size=(nodes, dim)) * 10 ** random.uniform(-0.5, 1, (nodes, 1))).astype(np.float32)
        self.nodes = random.choice(nodes, sources * (1 + each) + len(lengths) * count, not distinct).astype(np.int32)
        self.lengths, self.each, self.temperature = np.array(lengths), each, temperature
        self.targets = sources + np.arange(sources * each).reshape(sources, each)
        self.negatives = sources * (1 + each) + np.repeat(
            np.arange(len(lengths) * count).reshape(-1, count), lengths, 0
        )
        self.stores = stores_of(self.rows, slices)
        request = batch_of(self.nodes, lengths, each, count)
        self.kept, replies = zip(*(store.dots(OPENING, request) for store in self.stores), strict=True)
        self.parts = np.stack([np.frombuffer(reply.dots, np.int8) for reply in replies])
        self.squares = np.stack([np.frombuffer(reply.squares, np.float32) for reply in replies])
        self.drawn, self.factors, self.loss = ranking.errors(
            self.parts, self.squares, self.nodes, self.lengths, each, count, temperature
        )
        positions, errors = self.drawn.reshape(sources, 2, DRAWS).transpose(1, 0, 2).astype(int)
        self.errors = np.zeros((sources, count))
        np.put_along_axis(self.errors, positions * DRAWS + np.arange(DRAWS), errors, axis=1)

    def adjust(self):
        """The rows afterwards, as [node, (U, V), column]."""
        update = pb.Update(errors=self.drawn.tobytes(), factors=self.factors.tobytes(), rate=RATE)
        everyone, found = pb.RowsRequest(nodes=pack(range(len(self.rows)), np.int32)), []
        for store, kept in zip(self.stores, self.kept, strict=True):
            store.adjust(OPENING, kept, update)
            found.append(np.frombuffer(store.read(everyone).values, np.float32).reshape(len(self.rows), 2, -1))
        return np.concatenate(found, axis=2)

    def cosines(self, rows):
        """With each source's negatives, and with its targets."""
        unit = (rows / np.linalg.norm(rows, axis=1, keepdims=True))[self.nodes]
        return [np.einsum("id,ikd->ik", unit[: len(places)], unit[places]) for places in (self.negatives, self.targets)]

    def powers(self, cosines):
        return np.exp(cosines / self.temperature) * (self.nodes[self.negatives] != self.nodes[: len(cosines), None])

    def objective(self, rows):
        negative, positive = self.cosines(rows)
        return positive.sum() - self.each * self.temperature * np.log(self.powers(negative).sum(axis=1)).sum()


SHAPES = [
    (300, 128, 1, [70, 33], 4, 64),
    (300, 128, 4, [1, 2, 67], 1, 16),
    (40, 37, 3, [21], 3, 48),
    (5, 7, 7, [9, 5], 2, 32),
    (300, 300, 2, [5], 64, 1024),
]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_groups_error_is_its_part_of_the_softmax_of_whole_cosines_with_any_slicing(shape):
    """One drawn negative bears its group's error, so single negatives match only on average, as the next test holds."""
    case = Case(0, *shape)
    negative, positive = case.cosines(case.rows.astype(float))
    powers, sources = case.powers(negative), len(negative)
    np.testing.assert_allclose(1 / case.factors[0], np.linalg.norm(case.rows[case.nodes], axis=1), rtol=1e-5)
    np.testing.assert_allclose(case.factors[1, case.targets], positive, atol=0.5 / 127 + 1e-5)
    found = case.errors * case.factors[2, :sources, None] / case.each
    np.testing.assert_allclose(found.sum(axis=1), 1, rtol=1e-5)
    exact = powers / powers.sum(axis=1, keepdims=True)
    assert not found[powers == 0].any()
    found, exact = (errors.reshape(sources, -1, DRAWS).sum(axis=1) for errors in (found, exact))
    assert (np.abs(found - exact) <= 0.09 * exact + found.max(axis=1, keepdims=True) / 500).all()
    loss = np.log1p(powers.sum(axis=1) / np.exp(positive[:, 0] / case.temperature)).mean()
    assert case.loss / sources == pytest.approx(loss, abs=0.05)


def test_the_drawn_errors_have_the_softmax_for_their_mean():
    random, count, sources = np.random.default_rng(0), 64, 1000
    cosines = random.integers(-20, 20, count + 1, np.int8)
    nodes = np.r_[np.full(sources, 100), np.full(sources, 101), range(count)].astype(np.int32)
    drawn, factors, _ = ranking.errors(
        np.tile(cosines, (1, sources)), np.ones((1, len(nodes)), np.float32), nodes, np.array([sources]), 1, count, 0.1
    )
    positions, errors = drawn.reshape(sources, 2, DRAWS).transpose(1, 0, 2).astype(int)
    mean = np.bincount((positions * DRAWS + np.arange(DRAWS)).ravel(), (errors * factors[2, :sources, None]).ravel())
    powers = np.exp(cosines[:count] / 127 / 0.1)
    np.testing.assert_allclose(mean / sources, powers / powers.sum(), atol=0.003)


@pytest.mark.parametrize("shape", SHAPES)
def test_an_update_matches_numpy_step_for_step(shape):
    case = Case(1, *shape)
    (inverse, radial, weight), nodes, dim = case.factors, case.nodes, shape[1]
    expected = case.rows.astype(float)
    for index in range(shape[2]):
        columns = slice_columns(dim, shape[2], index)
        rows, history = expected[:, columns.start : columns.stop], np.full(len(expected), HISTORY)

        def direction(places, rows=rows):
            return rows[nodes[places]] * inverse[places, None]

        def step(place, own, pull, rows=rows, history=history):
            gradient = (pull - radial[place] * own) * inverse[place]
            history[nodes[place]] += gradient @ gradient * dim / rows.shape[1] / 128
            rows[nodes[place]] += RATE * gradient / np.sqrt(history[nodes[place]])

        for piece in np.split(np.arange(sum(case.lengths)), np.cumsum(case.lengths)[:-1]):
            noise = direction(case.negatives[piece[0]])
            pushed = np.zeros_like(noise)
            for source in piece:
                own, errors = direction(source), -weight[source] * case.errors[source]
                pull, pushed = errors @ noise, pushed + np.outer(errors, own)
                for place in case.targets[source]:
                    pull = pull + direction(place)
                    step(place, direction(place), own)
                step(source, own, pull)
            for place, own, pull in zip(case.negatives[piece[0]], noise, pushed, strict=True):
                step(place, own, pull)
    found = case.adjust()
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-4)
    np.testing.assert_array_equal(found[:, 1], -case.rows)
    assert sorted(case.stores[0].take_changed()) == np.unique(nodes).tolist()


@pytest.mark.parametrize("slices", [1, 3])
def test_every_row_moves_along_the_numerical_gradient_of_the_objective(slices):
    case = Case(2, 60, 6, slices, [3, 2], 2, 16, temperature=0.5, distinct=True)
    rows, moves = case.rows.astype(float), case.adjust()[:, 0] - case.rows
    nudges = 1e-6 * np.eye(rows.size).reshape(-1, *rows.shape)
    slope = np.array([case.objective(rows + nudge) - case.objective(rows - nudge) for nudge in nudges]) / 2e-6
    np.testing.assert_allclose(moves * HISTORY**0.5 / RATE, slope.reshape(rows.shape), rtol=0.1, atol=0.01)


@pytest.mark.parametrize("shape", [(300, 128, 1, [70], 4, 64), (40, 37, 1, [21], 3, 48)])
def test_a_slice_with_every_column_takes_the_same_step_by_itself_and_only_once(shape):
    case = Case(5, *shape)
    (store,) = stores_of(case.rows, 1)
    request = batch_of(case.nodes, *shape[3:], rate=RATE)
    first, again = store.train(OPENING, request), store.train(OPENING, request)
    np.testing.assert_array_equal(store.arrays["rows"][:, :, : shape[1]], case.adjust())
    assert (first.loss, first.weight, again.weight) == (pytest.approx(case.loss), sum(shape[3]), 0)
    assert sorted(store.take_changed()) == np.unique(case.nodes).tolist()


@pytest.mark.parametrize(
    ("slices", "batch", "cause"),
    [
        (2, batch_of([0] * 18, [1], 1, 16, rate=0), "holds every column"),
        (1, batch_of([0] * 18, [1], 1, 16, 0.01, rate=1), "temperature"),
        (1, batch_of([0] * 18, [1], 1, 16, np.nan, rate=1), "temperature"),
        (1, batch_of([9] * 18, [1], 1, 16, rate=1), "`tokens` has a value outside"),
        (1, pb.Batch(targets=b"1234", rate=1), "edges takes no `rate`"),
    ],
)
def test_a_bad_batch_with_a_rate_is_refused(slices, batch, cause):
    with pytest.raises(InputError, match=cause):
        stores_of(np.ones((9, 4)), slices)[0].train(OPENING, batch)


def test_a_batch_that_the_lane_is_past_is_not_trained_again():
    case = Case(3, *SHAPES[2])
    np.testing.assert_array_equal(case.adjust(), case.adjust())


def test_a_source_whose_negatives_are_all_itself_stays_finite():
    assert np.isfinite(Case(4, 1, 8, 2, [3], 2, 16).adjust()).all()


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        (batch_of([0] * 17 + [9], [1], 1, 16), "`tokens` has a value outside"),
        (batch_of([0] * 17, [1], 1, 16), "not 18 values"),
        (batch_of([0] * 17, [1], 0, 16), "1 to 64 targets"),
        (batch_of([0] * 10, [1], 1, 8), "negatives come in 16s"),
        (batch_of([], [1], 1, -16), "negatives come in 16s"),
        (batch_of([0] * 16, [0], 1, 16), "at least one source"),
        (batch_of([], [1025], 1, 16), "`lengths` has a value outside"),
        (batch_of([], [1024] * 9, 1, 1024), "too large"),
        (batch_of([0] * 18, [1], 1, 16, position=-1), "position"),
        (batch_of([0] * 18, [1], 1, 16, targets=b"1234"), "all its nodes in `tokens`"),
    ],
)
def test_a_bad_batch_is_refused(batch, cause):
    with pytest.raises(InputError, match=cause):
        stores_of(np.ones((9, 4)), 1)[0].dots(OPENING, batch)


@pytest.mark.parametrize(
    ("errors", "factors", "cause"),
    [
        ([0] * 31, [1] * 54, "`errors` has 31 bytes"),
        ([1] * 32, [1] * 54, "not in its group"),
        ([0] * 32, [1] * 53, "`factors` has"),
        ([0] * 32, [np.nan] * 54, "not a finite"),
    ],
)
def test_a_bad_update_is_refused_and_does_not_move_the_lane(errors, factors, cause):
    (store,) = stores_of(np.ones((9, 4)), 1)
    kept, _ = store.dots(OPENING, batch_of([0] * 18, [1], 1, 16))
    with pytest.raises(InputError, match=cause):
        store.adjust(OPENING, kept, pb.Update(errors=bytes(errors), factors=pack(factors, np.float32)))
    assert not store.progress().positions
