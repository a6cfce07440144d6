"""The kernels against the formulas, written out in NumPy."""

import mmap
import os
import platform
import subprocess
import sys

import numpy as np
import pytest

from psembed.psserver import kernels
from psembed.psserver.kernels import skipgram
from psembed.psserver.specs import MAX_PIECE, NEGATIVES, STEPS_PER_LOGIT, slice_columns, whole_lines

MAP_NORESERVE = 0x4000


def frozen(array):
    """As arrays come off the wire, so that the tests share the servers' compiled code."""
    array.flags.writeable = False
    return array


class Case:
    def __init__(self, seed):
        random = np.random.default_rng(seed)
        self.columns = int(random.choice([1, 7, 16, 43, 64, 130]))
        self.window = int(random.choice([1, 2, 5, 10, 11, 40]))
        self.slots, nodes = NEGATIVES + 2 * self.window, int(random.choice([3, 50, 500]))
        self.rows = np.zeros((nodes, 2, whole_lines(self.columns)), np.float32)
        self.rows[:, :, : self.columns] = random.normal(0, 0.4, (nodes, 2, self.columns))
        self.history = random.uniform(0.3, 3, (nodes, 2)).astype(np.float32)
        self.lengths = frozen(random.choice([1, 2, 3, 4, 9, 33, 80], 5).astype(np.uint16))
        self.tokens = frozen(random.integers(nodes, size=self.lengths.sum(), dtype=np.int32))
        self.negatives = random.integers(nodes, size=(5, NEGATIVES), dtype=np.int32)
        self.logits = frozen(random.integers(-127, 128, len(self.tokens) * self.slots, dtype=np.int8))
        self.batch = self.rows, self.history, self.tokens, self.lengths, self.negatives, self.window

    def split(self, slots):
        return np.split(slots, np.cumsum(self.lengths, dtype=int)[:-1] * self.slots)

    def walks(self):
        return zip(np.split(self.tokens, np.cumsum(self.lengths, dtype=int)[:-1]), self.negatives, strict=True)

    def pairs(self, n):
        """(slot, token, context) for the contexts within a walk of n tokens."""
        offsets = [d for d in range(-self.window, self.window + 1) if d]
        slots = [(i, i + d) for i in range(n) for d in offsets]
        return [(n * NEGATIVES + slot, i, j) for slot, (i, j) in enumerate(slots) if 0 <= j < n]

    def products(self, walk, negatives):
        u, v = self.rows.astype(float).transpose(1, 0, 2)
        exact = np.zeros(len(walk) * self.slots)
        exact[: len(walk) * NEGATIVES] = (u[walk] @ v[negatives].T).ravel()
        for slot, i, j in self.pairs(len(walk)):
            exact[slot] = u[walk[i]] @ v[walk[j]]
        return exact

    def weighed(self, n, block):
        """The logits and weights of (token, context), then those of (token, negative)."""
        logits, weights = np.zeros((n, n)), np.zeros((n, n))
        for slot, i, j in self.pairs(n):
            logits[i, j], weights[i, j] = block[slot] / STEPS_PER_LOGIT, 1 / abs(i - j)
        noise = block[: n * NEGATIVES].reshape(n, NEGATIVES) / STEPS_PER_LOGIT
        return logits, weights, noise, weights.sum(axis=1, keepdims=True) / NEGATIVES


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("seed", range(25))
def test_dots_are_the_exact_products_to_within_half_a_step(seed):
    case = Case(seed)
    dots, scales = skipgram.dots(*case.batch)
    for (walk, negatives), block, scale in zip(case.walks(), case.split(dots), scales, strict=True):
        exact = case.products(walk, negatives)
        assert scale == pytest.approx(np.abs(exact).max() / 127, rel=1e-4)
        assert np.abs(block * scale - exact).max() <= 0.501 * scale


@pytest.mark.parametrize("seed", range(25))
def test_adjust_is_row_wise_adagrad_on_the_weighted_loss(seed):
    case, gain, rate, decay = Case(seed), 0.03, 0.2, 0.017
    rows, history = case.rows.astype(float), case.history.astype(float)

    def step(node, matrix, gradient):
        history[node, matrix] += gain * gradient @ gradient
        rows[node, matrix] += rate * gradient / np.sqrt(history[node, matrix])

    for (walk, negatives), block in zip(case.walks(), case.split(case.logits), strict=True):
        u, v, noise = rows[walk, 0], rows[walk, 1], rows[negatives, 1]
        logits, weights, noise_logits, noise_weights = case.weighed(len(walk), block)
        pull, push = weights * (1 - sigmoid(logits)), -noise_weights * sigmoid(noise_logits)
        shrink = decay * weights.sum(axis=1, keepdims=True)
        du, dv = pull @ v + push @ noise - shrink * u, pull.T @ u - shrink * v
        for node in np.unique(walk):
            step(node, 0, du[walk == node].sum(axis=0))
            step(node, 1, dv[walk == node].sum(axis=0))
        for node, dv in zip(negatives, push.T @ u, strict=True):
            step(node, 1, dv)
    skipgram.adjust(*case.batch, case.logits.view(np.uint8), *np.float32([gain, rate, decay]))
    np.testing.assert_allclose(case.rows, rows, atol=2e-4)
    np.testing.assert_allclose(case.history, history, rtol=2e-4)


@pytest.mark.parametrize("seed", range(15))
def test_training_on_whole_rows_adjusts_each_walk_by_its_exact_products(seed):
    case, apart, steps = Case(seed), Case(seed), np.float32([0.03, 0.2, 0.017])
    for number, (walk, negatives) in enumerate(apart.walks()):
        lengths = apart.lengths[number : number + 1]
        exact = np.rint(apart.products(walk, negatives) * STEPS_PER_LOGIT).clip(-127, 127)
        logits = frozen(exact.astype(np.int8).view(np.uint8))
        skipgram.adjust(apart.rows, apart.history, walk, lengths, negatives, apart.window, logits, *steps)
        if number == 0:
            loss = skipgram.loss(logits, lengths, apart.window, 1)
    assert skipgram.train(*case.batch, *steps) == loss
    np.testing.assert_array_equal(case.rows, apart.rows)
    np.testing.assert_array_equal(case.history, apart.history)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_training_on_whole_rows_tells_of_a_product_that_is_not_finite(value):
    case = Case(0)
    case.rows[case.tokens[-1], 0, 0] = value
    assert np.isnan(skipgram.train(*case.batch, *np.float32([0.03, 0.2, 0.017]))[0])


@pytest.mark.parametrize("nodes", [2, 300, 2**31 - 1])
def test_repeats_are_found_within_each_walk_up_to_the_longest(nodes):
    random, lengths = np.random.default_rng(nodes), frozen(np.uint16([MAX_PIECE, 1, MAX_PIECE, 80]))
    tokens = frozen(random.choice(random.integers(nodes, size=2000, dtype=np.int32), lengths.sum()))
    walks = [walk.tolist() for walk in np.split(tokens, np.cumsum(lengths, dtype=int)[:-1])]
    previous, last = skipgram._find_repeats(tokens, lengths)
    places = [(walk, i, node) for walk in walks for i, node in enumerate(walk)]
    assert last.tolist() == [node not in walk[i + 1 :] for walk, i, node in places]
    assert previous.tolist() == [i - 1 - [*walk[:i][::-1], node].index(node) for walk, i, node in places]


@pytest.mark.parametrize("seed", range(10))
def test_loss_is_the_weighted_log_loss(seed):
    case, total, weight = Case(seed), 0, 0
    for n, block in zip(map(int, case.lengths), case.split(case.logits), strict=True):
        logits, weights, noise_logits, noise_weights = case.weighed(n, block)
        total -= (weights * np.log(sigmoid(logits))).sum() + (noise_weights * np.log(sigmoid(-noise_logits))).sum()
        weight += 2 * weights.sum()
    assert skipgram.loss(case.logits.view(np.uint8), case.lengths, case.window, 1) == pytest.approx((total, weight))


def test_large_partial_products_that_cancel_give_a_small_logit():
    parts = [(np.int8(part), np.float32([0.4])) for part in ([127, 127, -127], [-125, 0, 0])]
    logits = skipgram.sum_parts(parts, np.array([1]), 3).view(np.int8)
    assert logits.tolist() == [round(0.8 * STEPS_PER_LOGIT), 127, -127]


@pytest.mark.parametrize("seed", range(10))
def test_logits_are_the_sum_of_the_slices_scaled_products(seed):
    random = np.random.default_rng(seed)
    slices, slots, lengths = random.integers(1, 6), int(random.integers(1, 60)), random.integers(1, 90, 7)
    dots = random.integers(-127, 128, (slices, lengths.sum() * slots), np.int8)
    scales = random.uniform(0, 0.05, (slices, len(lengths))).astype(np.float32)
    exact = (dots * np.repeat(scales, lengths * slots, axis=1)).sum(axis=0) * STEPS_PER_LOGIT
    logits = skipgram.sum_parts(list(zip(dots, scales, strict=True)), lengths, slots).view(np.int8)
    assert np.abs(logits - exact.clip(-127, 127)).max() < 0.501


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_a_value_out_of_range_shows_in_the_scale(value):
    case = Case(0)
    case.rows[case.tokens[0], 0, : case.columns] = case.rows[:, 1, 0] = value
    assert not np.isfinite(skipgram.dots(*case.batch)[1][0])


def test_negative_ranges_follow_the_buckets():
    bounds, shares = np.array([0, 8, 24, 1000]), np.array([0.5, 0.8, 1.0])
    firsts = skipgram.draw_ranges(3, 0, 20_000, 8, bounds, shares)
    assert firsts.shape == (20_000, 4)
    assert not (firsts % 8).any()
    observed = np.histogram(firsts, [0, 8, 16, 24, 1000])[0] / firsts.size
    np.testing.assert_allclose(observed, [0.5, 0.15, 0.15, 0.2], atol=0.01)
    np.testing.assert_array_equal(skipgram.draw_ranges(3, 500, 10, 8, bounds, shares), firsts[500:510])


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 1000])
def test_each_round_of_starts_is_a_new_permutation(size):
    rounds = kernels.shuffled(7, 0, 3 * size, size).reshape(3, size)
    assert (np.sort(rounds) == np.arange(size)).all()
    assert size < 16 or (rounds[0] != rounds[1]).any()
    np.testing.assert_array_equal(kernels.shuffled(7, size, size, size), rounds[1])


def test_slices_share_out_every_column_once():
    for dim in [*range(1, 70), 100, 128, 300, 4096]:
        for slices in range(1, min(dim, 20) + 1):
            parts = [slice_columns(dim, slices, index) for index in range(slices)]
            assert all(parts)
            assert [column for part in parts for column in part] == list(range(dim))


def test_rows_are_addressed_with_64_bit_offsets():
    """20 million nodes at 128 columns. Only the touched pages of the zeros take memory."""
    nodes = 20_000_000
    rows = np.frombuffer(mmap.mmap(-1, nodes * 256 * 4, mmap.MAP_PRIVATE | MAP_NORESERVE), np.float32).reshape(
        nodes, 2, 128
    )
    history, tokens = np.ones((nodes, 2), np.float32), frozen(np.array([nodes - 1, nodes - 2], np.int32))
    rows[-1, 0], rows[-2, 1] = 0.5, 0.25
    batch = rows, history, tokens, frozen(np.array([2], np.uint16)), np.zeros((1, NEGATIVES), np.int32), 1
    dots, scales = skipgram.dots(*batch)
    assert dots[2 * NEGATIVES + 1] * scales[0] == pytest.approx(16)
    skipgram.adjust(*batch, frozen(np.zeros(len(dots), np.uint8)), *np.float32([0.01, 0.2, 0]))
    assert (rows[-1, 0] > 0.5).all()


@pytest.mark.exhaustive
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx2,+fma"), ("generic", "")])
def test_the_formulas_hold_with_narrower_vectors(name, features):
    """The generic processor has four floats to a vector, as ARM does."""
    target = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-m", "pytest", "-q", __file__, "-k", "dots or adjust"], env=target, check=True)
