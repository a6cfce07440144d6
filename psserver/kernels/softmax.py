"""The worker's share of a step of `ranking`: from the slices' partial cosines to the errors of a sampled softmax."""

from typing import Any

import numpy as np

from psembed.psserver.kernels.jit import kernel
from psembed.psserver.kernels.ranking import STEPS_PER_COSINE
from psembed.psserver.kernels.simd import dot, exponentials

F, at = np.float32, np.uint64
wide: Any = np.int64

LARGEST_ERROR = 255


def errors(
    parts: np.ndarray, squares: np.ndarray, nodes: np.ndarray, lengths: np.ndarray, each: int, count: int,
    temperature: float,
) -> tuple[np.ndarray, np.ndarray, float]:  # fmt: skip
    """The `errors` and `factors` of `ranking.adjust`, and the mean loss, from each slice's `ranking.cosines`.

    A target's error is 1. A negative's is -each * the softmax of cosine / temperature over the source's negatives, as
    a byte that is LARGEST_ERROR for the nearest. A negative that is the source itself takes no part. The loss is the
    cross-entropy of each source's first target among its negatives.
    """
    whole, sources = squares.sum(axis=0), int(lengths.sum())
    out, factors = np.empty(sources * count, np.uint8), np.zeros((3, len(nodes)), F)
    factors[0] = 1 / np.sqrt(whole)
    work = np.empty(count + each, F), np.empty(count, F)
    shares = np.sqrt(squares / whole)
    loss = _errors(parts, shares, nodes, lengths, sources, each, count, F(1 / temperature), work, out, factors)
    return out, factors, loss / sources


@kernel
def _errors(
    parts: Any, shares: Any, nodes: Any, lengths: Any, sources: int, each: int, count: int, sharpness: Any,
    work: Any, out: Any, factors: Any,
) -> float:  # fmt: skip
    cosines, powers = work
    bits, radial, weights = powers.view(np.int32), factors[1], factors[2]
    loss, end = 0.0, 0
    for piece in range(len(lengths)):
        first, end, shared = end, end + wide(lengths[piece]), sources * (1 + each) + piece * count
        for i in range(first, end):
            slot, targets, source = i * (count + each), sources + i * each, nodes[at(i)]
            for k in range(count + each):
                cosines[at(k)] = 0
            for s in range(len(parts)):
                part, share = parts[s], shares[s]
                own = share[at(i)] * F(1 / STEPS_PER_COSINE)
                for k in range(count):
                    cosines[at(k)] += own * share[at(shared + k)] * F(part[at(slot + k)])
                for t in range(each):
                    cosines[at(count + t)] += own * share[at(targets + t)] * F(part[at(slot + count + t)])
            exponentials(powers, sharpness, cosines, count)
            for k in range(count):
                powers[at(k)] *= F(nodes[at(shared + k)] != source)
            top = np.int32(27 << 23)  # the largest power, or 2 ** -100; found on the bits, which vectorises
            for k in range(count):
                top = np.int32(max(top, bits[at(k)]))
            unit, total = np.int32(top).view(F) / F(LARGEST_ERROR), np.int32(0)
            inverse = F(1) / unit
            for k in range(count):
                powers[at(k)] = np.rint(powers[at(k)] * inverse)
            for k in range(count):
                error = np.int32(powers[at(k)])
                out[at(i * count + k)], total = error, np.int32(total + error)
            loss += np.log1p(unit * F(total) * np.exp(-cosines[at(count)] * sharpness))
            for t in range(each):
                weights[at(targets + t)], radial[at(targets + t)] = 1, cosines[at(count + t)]
                radial[at(i)] += cosines[at(count + t)]
            weight = weights[at(i)] = F(each) / F(max(total, np.int32(1)))
            radial[at(i)] -= weight * dot(powers, 0, cosines, 0, count)
            for k in range(count):
                radial[at(shared + k)] -= weight * powers[at(k)] * cosines[at(k)]
    return loss
