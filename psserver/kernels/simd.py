"""Vector instructions for numba loops: a register-tiled matrix product and a few operations on rows.

Every array is C-contiguous float32, and every position or stride counts elements from its start.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 8  # floats in a vector
LINE = 16  # floats in a cache line
TILE = 4  # rows of a product's tile

_F32, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_F32, LANES)
_ZERO = ir.Constant(_VECTOR, None)
_FAST = ("contract", "reassoc")  # not "fast": a NaN must stay a NaN, so that divergence is seen


class _Emitter:
    """Writes LLVM IR for one call. Array arguments become pointers to their data."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.builder = builder
        self.arguments = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, arguments, strict=True)
        ]

    def move(self, pointer: Any, count: Any, stride: Any = 1) -> Any:
        count, stride = (_I64(x) if isinstance(x, int) else x for x in (count, stride))
        return self.builder.gep(pointer, [self.builder.mul(count, stride)])

    def load(self, pointer: Any, vector: Any = 0) -> Any:
        return self.builder.load(self._vector_at(pointer, vector), align=4)

    def store(self, value: Any, pointer: Any, vector: Any = 0) -> None:
        self.builder.store(value, self._vector_at(pointer, vector), align=4)

    def _vector_at(self, pointer: Any, vector: Any) -> Any:
        return self.builder.bitcast(self.move(pointer, vector, LANES), _VECTOR.as_pointer())

    def shuffle(self, x: Any, y: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(x, y, ir.Constant(ir.VectorType(_I32, LANES), lanes))

    def splat(self, scalar: Any) -> Any:
        return self.shuffle(self.builder.insert_element(_ZERO, scalar, _I32(0)), _ZERO, [0] * LANES)

    def fma(self, x: Any, y: Any, total: Any) -> Any:
        return self.builder.fadd(self.builder.fmul(x, y, flags=_FAST), total, flags=_FAST)

    def accumulate(self, slot: Any, x: Any, y: Any) -> None:
        self.builder.store(self.fma(x, y, self.builder.load(slot)), slot)

    def lines(self, width: Any) -> Any:
        """A loop whose index runs over the cache lines of a row."""
        return cgutils.for_range(self.builder, self.builder.udiv(width, _I64(LINE)))


def _product(columns: int, add: bool) -> Any:
    vectors = range(columns // LANES)

    def typed(
        _: Any,
        out: Any, out_at: Any, out_row: Any,
        a: Any, a_at: Any, a_row: Any, a_step: Any,
        b: Any, b_at: Any, b_step: Any,
        steps: Any,
    ) -> Any:  # fmt: skip
        def emit(*call: Any) -> None:
            e = _Emitter(*call)
            out, out_at, out_row, a, a_at, a_row, a_step, b, b_at, b_step, steps = e.arguments
            targets = [e.move(e.move(out, out_at), r, out_row) for r in range(TILE)]
            sums = [
                [cgutils.alloca_once_value(e.builder, e.load(target, v) if add else _ZERO) for v in vectors]
                for target in targets
            ]
            with cgutils.for_range(e.builder, steps) as loop:
                right = [e.load(e.move(e.move(b, b_at), loop.index, b_step), v) for v in vectors]
                column = e.move(e.move(a, a_at), loop.index, a_step)
                for r in range(TILE):
                    left = e.splat(e.builder.load(e.move(column, r, a_row)))
                    for v in vectors:
                        e.accumulate(sums[r][v], left, right[v])
            for target, row in zip(targets, sums, strict=True):
                for v in vectors:
                    e.store(e.builder.load(row[v]), target, v)

        at = types.int64
        return types.void(out, at, at, a, at, at, at, b, at, at, at), emit

    return intrinsic(typed)


# out[out_at + r * out_row + c] = sum over k < steps of a[a_at + r * a_row + k * a_step] * b[b_at + k * b_step + c],
# for r < TILE and c < 16 or 24, all in registers. Free strides let `a` be a matrix, its transpose or a band.
product16, product24, add_product16 = _product(16, False), _product(24, False), _product(16, True)


@intrinsic
def transpose8(_: Any, out: Any, out_at: Any, out_row: Any, a: Any, a_at: Any, a_row: Any) -> Any:
    """Write the transpose of an 8 x 8 block of `a` into `out`."""

    def emit(*call: Any) -> None:
        e = _Emitter(*call)
        out, out_at, out_row, a, a_at, a_row = e.arguments
        rows = [e.load(e.move(e.move(a, a_at), r, a_row)) for r in range(LANES)]
        for bit in (1, 2, 4):  # exchange one bit of the row number with the same bit of the lane number
            low = [lane ^ bit | LANES if lane & bit else lane for lane in range(LANES)]
            high = [lane | LANES if lane & bit else lane | bit for lane in range(LANES)]
            rows = [e.shuffle(rows[r & ~bit], rows[r | bit], high if r & bit else low) for r in range(LANES)]
        for r, row in enumerate(rows):
            e.store(row, e.move(e.move(out, out_at), r, out_row))

    at = types.int64
    return types.void(out, at, at, a, at, at), emit


def _row_update(add: bool) -> Any:
    def typed(_: Any, out: Any, out_at: Any, factor: Any, a: Any, a_at: Any, width: Any) -> Any:
        def emit(*call: Any) -> None:
            e = _Emitter(*call)
            out, out_at, factor, a, a_at, width = e.arguments
            with e.lines(width) as loop:
                source, target = (e.move(e.move(x, at), loop.index, LINE) for x, at in ((a, a_at), (out, out_at)))
                for v in range(LINE // LANES):
                    x, y = e.splat(factor), e.load(source, v)
                    e.store(e.fma(x, y, e.load(target, v)) if add else e.builder.fmul(x, y), target, v)

        at = types.int64
        return types.void(out, at, types.float32, a, at, at), emit

    return intrinsic(typed)


# out[out_at:][:width] = (or +=) factor * a[a_at:][:width], for a width of whole cache lines.
set_row, add_row = _row_update(False), _row_update(True)


@intrinsic
def squared_length(_: Any, a: Any, a_at: Any, width: Any) -> Any:
    """The sum of squares of a row of whole cache lines."""

    def emit(*call: Any) -> Any:
        e = _Emitter(*call)
        a, a_at, width = e.arguments
        sums = [cgutils.alloca_once_value(e.builder, _ZERO) for _ in range(LINE // LANES)]
        with e.lines(width) as loop:
            for v, slot in enumerate(sums):
                x = e.load(e.move(e.move(a, a_at), loop.index, LINE), v)
                e.accumulate(slot, x, x)
        total = e.builder.fadd(*(e.builder.load(slot) for slot in sums))
        for bit in (4, 2, 1):
            total = e.builder.fadd(total, e.shuffle(total, total, [lane ^ bit for lane in range(LANES)]))
        return e.builder.extract_element(total, _I32(0))

    return types.float32(a, types.int64, types.int64), emit


@intrinsic
def prefetch(_: Any, a: Any, a_at: Any) -> Any:
    """Start loading one cache line."""

    def emit(*call: Any) -> None:
        e = _Emitter(*call)
        address = e.builder.bitcast(e.move(*e.arguments), cgutils.voidptr_t)
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(e.builder.module, shape, "llvm.prefetch.p0")
        e.builder.call(function, [address, _I32(0), _I32(2), _I32(1)])  # to read, into level 2, as data

    return types.void(a, types.int64), emit
