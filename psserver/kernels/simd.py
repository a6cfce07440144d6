"""Vector instructions for numba loops: a register-tiled matrix product and a few operations on rows.

Every array is C-contiguous, and float32 unless it says otherwise. Every position or stride counts elements.
LLVM cuts a vector that is wider than the processor's into several, so only the size of a tile depends on the target.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from psembed.psserver.kernels import inline

LANES = 8  # the side of a block that is transposed at once
LINE = 16  # floats in a cache line, and in the widest vector
TILE = 4  # rows of a product's tile

_F32 = ir.FloatType()
_I8 = ir.IntType(8)
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float's lowest bits
_FAST = ("contract", "reassoc")  # not "fast": a NaN must stay a NaN, so that divergence is seen


class _Emitter:
    """Writes LLVM IR for one call, on vectors of `lanes` floats. Array arguments become pointers to their data."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any, *, lanes: int | None = None) -> None:
        features = context.codegen().magic_tuple()[2]  # also what numba's cache is keyed by
        self.builder = builder
        self.lanes = lanes or (LINE if "+avx512f" in features.split(",") else LANES)
        self.floats = ir.VectorType(_F32, self.lanes)
        self.zero = ir.Constant(self.floats, None)
        self.arguments = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, arguments, strict=True)
        ]

    def move(self, pointer: Any, count: Any, stride: Any = 1) -> Any:
        count, stride = (_I64(x) if isinstance(x, int) else x for x in (count, stride))
        return self.builder.gep(pointer, [self.builder.mul(count, stride)])

    def load(self, pointer: Any, vector: Any = 0) -> Any:
        return self.builder.load(self._vector_at(pointer, vector), align=1)

    def store(self, value: Any, pointer: Any, vector: Any = 0) -> None:
        self.builder.store(value, self._vector_at(pointer, vector), align=1)

    def _vector_at(self, pointer: Any, vector: Any) -> Any:
        kind = ir.VectorType(pointer.type.pointee, self.lanes)
        return self.builder.bitcast(self.move(pointer, vector, self.lanes), kind.as_pointer())

    def shuffle(self, x: Any, y: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(x, y, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))

    def splat(self, scalar: Any) -> Any:
        if isinstance(scalar, float):
            return ir.Constant(self.floats, scalar)
        return self.shuffle(self.builder.insert_element(self.zero, scalar, _I32(0)), self.zero, [0] * self.lanes)

    def fma(self, x: Any, y: Any, total: Any) -> Any:
        return self.builder.fadd(self.builder.fmul(x, y, flags=_FAST), total, flags=_FAST)

    def accumulate(self, slot: Any, x: Any, y: Any) -> None:
        self.builder.store(self.fma(x, y, self.builder.load(slot)), slot)

    def covering(self, count: Any) -> Any:
        """The number of vectors that cover `count` floats."""
        return self.builder.udiv(self.builder.add(count, _I64(self.lanes - 1)), _I64(self.lanes))

    def vectors(self, count: Any) -> Any:
        """A loop whose index runs over those."""
        return _short_loop(self.builder, self.covering(count))

    def exp2(self, x: Any) -> Any:
        """2 ** x to within 4e-6 of itself, for |x| < 127: a whole power, made as bits, times a series for the rest."""
        b = self.builder
        integers = ir.VectorType(_I32, self.lanes)
        shifted = b.fadd(x, self.splat(_ROUNDER))
        rest = b.fsub(x, b.fsub(shifted, self.splat(_ROUNDER)))
        series = None
        for k in range(5, -1, -1):
            term = self.splat(math.log(2) ** k / math.factorial(k))
            series = term if series is None else self.fma(series, rest, term)
        exponent = b.shl(b.bitcast(shifted, integers), ir.Constant(integers, 23))
        return b.bitcast(b.add(b.bitcast(series, integers), exponent), self.floats)

    def tile(self, first: Any, count: int, add: bool) -> None:
        """`count` vectors of each of a product's rows, from vector `first` on, summed in registers."""
        out, out_at, out_row, a, a_at, a_row, a_step, b, b_at, b_step, steps = self.arguments[:11]
        out, b = (self.move(self.move(x, at), first, self.lanes) for x, at in ((out, out_at), (b, b_at)))
        targets = [self.move(out, r, out_row) for r in range(TILE)]
        sums = [
            [cgutils.alloca_once_value(self.builder, self.load(target, v) if add else self.zero) for v in range(count)]
            for target in targets
        ]
        with _short_loop(self.builder, steps) as step:
            right = [self.load(self.move(b, step, b_step), v) for v in range(count)]
            column = self.move(self.move(a, a_at), step, a_step)
            for r in range(TILE):
                left = self.splat(self.builder.load(self.move(column, r, a_row)))
                for v in range(count):
                    self.accumulate(sums[r][v], left, right[v])
        for target, row in zip(targets, sums, strict=True):
            for v in range(count):
                self.store(self.builder.load(row[v]), target, v)


@contextmanager
def _short_loop(builder: Any, count: Any) -> Iterator[Any]:
    """Gives the index of a loop that LLVM must not unroll, which would cost more to enter and compile than it saves."""
    before = builder.block
    body = builder.append_basic_block("body")
    after = builder.append_basic_block("after")
    builder.cbranch(builder.icmp_signed(">", count, _I64(0)), body, after)
    builder.position_at_end(body)
    index = builder.phi(_I64)
    index.add_incoming(_I64(0), before)
    yield index
    following = builder.add(index, _I64(1))
    index.add_incoming(following, builder.block)
    back = builder.cbranch(builder.icmp_signed("<", following, count), body, after)
    module = builder.module
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = loop, hint  # LLVM knows a loop's hints by their naming themselves first
    back.set_metadata("llvm.loop", loop)
    builder.position_at_end(after)


def _product(add: bool) -> Any:
    def typed(
        _: Any,
        out: Any, out_at: Any, out_row: Any,
        a: Any, a_at: Any, a_row: Any, a_step: Any,
        b: Any, b_at: Any, b_step: Any,
        steps: Any, columns: Any,
    ) -> Any:  # fmt: skip
        def emit(*call: Any) -> None:
            e = _Emitter(*call)
            builder = e.builder
            done = _I64(0)
            vectors = e.covering(e.arguments[-1])
            for size in (4 if e.lanes == LINE else 3, 2, 1):  # the widest tile that the registers hold, then the rest
                left = builder.sub(vectors, done)
                tiles = builder.udiv(left, _I64(size))
                if size == 3:  # a tile of one vector waits on its own sums, so 4 is better cut into 2 + 2
                    odd = builder.icmp_signed("==", builder.urem(left, _I64(3)), _I64(1))
                    odd = builder.and_(odd, builder.icmp_signed(">", tiles, _I64(0)))
                    tiles = builder.sub(tiles, builder.zext(odd, _I64))
                with _short_loop(builder, tiles) as tile:
                    e.tile(builder.add(done, builder.mul(tile, _I64(size))), size, add)
                done = builder.add(done, builder.mul(tiles, _I64(size)))

        at = types.int64
        return types.void(out, at, at, a, at, at, at, b, at, at, at, at), emit

    return intrinsic(typed)


# out[out_at + r * out_row + c] = (or +=) the sum over k < steps of
# a[a_at + r * a_row + k * a_step] * b[b_at + k * b_step + c], for r < TILE, and c up to `columns` and on to a whole
# vector. Free strides let `a` be a matrix, its transpose or a band.
product, add_product = _product(False), _product(True)


@inline
def product16(
    out: Any, out_at: Any, out_row: Any, a: Any, a_at: Any, a_row: Any, a_step: Any, b: Any, b_at: Any, b_step: Any,
    steps: Any,
) -> None:  # fmt: skip
    """`product` for 16 columns."""
    product(out, out_at, out_row, a, a_at, a_row, a_step, b, b_at, b_step, steps, 16)


@intrinsic
def transpose8(_: Any, out: Any, out_at: Any, out_row: Any, a: Any, a_at: Any, a_row: Any) -> Any:
    """Write the transpose of an 8 x 8 block of `a` into `out`."""

    def emit(*call: Any) -> None:
        e = _Emitter(*call, lanes=LANES)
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
            e = _Emitter(*call, lanes=LINE)
            out, out_at, factor, a, a_at, width = e.arguments
            target = e.move(out, out_at)
            x = e.splat(factor)
            with e.vectors(width) as v:
                y = e.load(e.move(a, a_at), v)
                e.store(e.fma(x, y, e.load(target, v)) if add else e.builder.fmul(x, y), target, v)

        at = types.int64
        return types.void(out, at, types.float32, a, at, at), emit

    return intrinsic(typed)


# out[out_at:][:width] = (or +=) factor * a[a_at:][:width], for a width of whole cache lines.
set_row, add_row = _row_update(False), _row_update(True)


@intrinsic
def copy_lines(_: Any, out: Any, out_at: Any, a: Any, a_at: Any, count: Any) -> Any:
    """Copy `count` floats, and those after them up to a multiple of LINE."""

    def emit(*call: Any) -> None:
        e = _Emitter(*call, lanes=LINE)
        out, out_at, a, a_at, count = e.arguments
        with e.vectors(count) as v:
            # Adding zero keeps LLVM from calling memcpy for a few bytes.
            e.store(e.builder.fadd(e.load(e.move(a, a_at), v), e.zero), e.move(out, out_at), v)

    at = types.int64
    return types.void(out, at, a, at, at), emit


@intrinsic
def weighed_sigmoids(
    _: Any, out: Any, out_at: Any, factor: Any, weights: Any, steps: Any, steps_at: Any, unit: Any, count: Any
) -> Any:
    """out[k] = factor * weights[k] * sigmoid(unit * steps[k]), for int8 `steps`, up to `count` and a whole vector."""

    def emit(*call: Any) -> None:
        e = _Emitter(*call)
        out, out_at, factor, weights, steps, steps_at, unit, count = e.arguments
        b = e.builder
        slope = e.splat(b.fmul(unit, _F32(-math.log2(math.e))))
        with e.vectors(count) as v:
            power = e.exp2(b.fmul(b.sitofp(e.load(e.move(steps, steps_at), v), e.floats), slope))
            weight = b.fmul(e.load(weights, v), e.splat(factor))
            e.store(b.fdiv(weight, b.fadd(power, e.splat(1.0))), e.move(out, out_at), v)

    at = types.int64
    return types.void(out, at, types.float32, weights, steps, at, types.float32, at), emit


@intrinsic
def exponentials(_: Any, out: Any, factor: Any, a: Any, count: Any) -> Any:
    """out[k] = exp(factor * a[k]), for exponents within +-87, up to `count` and a whole vector."""

    def emit(*call: Any) -> None:
        e = _Emitter(*call)
        out, factor, a, count = e.arguments
        slope = e.splat(e.builder.fmul(factor, _F32(math.log2(math.e))))
        with e.vectors(count) as v:
            e.store(e.exp2(e.builder.fmul(e.load(a, v), slope)), out, v)

    return types.void(out, types.float32, a, types.int64), emit


@intrinsic
def draw_by_lane(_: Any, drawn: Any, a: Any, count: Any, point: Any) -> Any:
    """Read `a` as whole lines, and turn each of its LINE columns into running sums.

    The int32 drawn[column] becomes the first line whose sum is above `point` times the column's total, or the last.
    """

    def emit(*call: Any) -> None:
        e = _Emitter(*call, lanes=LINE)
        drawn, a, count, point = e.arguments
        b = e.builder
        total = cgutils.alloca_once_value(b, e.zero)
        with e.vectors(count) as v:
            b.store(b.fadd(b.load(total), e.load(a, v)), total)
            e.store(b.load(total), a, v)
        wanted = b.fmul(b.load(total), e.splat(point))
        integers = ir.VectorType(_I32, LINE)
        passed = cgutils.alloca_once_value(b, ir.Constant(integers, None))
        with e.vectors(b.sub(count, _I64(LINE))) as v:
            b.store(b.add(b.load(passed), b.zext(b.fcmp_ordered("<=", e.load(a, v), wanted), integers)), passed)
        e.store(b.load(passed), drawn)

    return types.void(drawn, a, types.int64, types.float32), emit


@intrinsic
def dot(_: Any, a: Any, a_at: Any, b: Any, b_at: Any, width: Any) -> Any:
    """The dot product of two rows of whole cache lines."""

    def emit(*call: Any) -> Any:
        e = _Emitter(*call, lanes=LINE)
        a, a_at, b, b_at, width = e.arguments
        slot = cgutils.alloca_once_value(e.builder, e.zero)
        with e.vectors(width) as v:
            e.accumulate(slot, e.load(e.move(a, a_at), v), e.load(e.move(b, b_at), v))
        total = e.builder.load(slot)
        for half in (8, 4, 2, 1):
            total = e.builder.fadd(*(e.shuffle(total, total, list(range(k, k + half))) for k in (0, half)))
        return e.builder.extract_element(total, _I32(0))

    at = types.int64
    return types.float32(a, at, b, at, at), emit


@inline
def squared_length(a: Any, a_at: Any, width: Any) -> Any:
    return dot(a, a_at, a, a_at, width)


def _prefetch(level: int) -> Any:
    """The code that starts loading one cache line, of an array of any type, into a level of the cache."""

    def emit(*call: Any) -> None:
        e = _Emitter(*call)
        address = e.builder.bitcast(e.move(*e.arguments), cgutils.voidptr_t)
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(e.builder.module, shape, "llvm.prefetch.p0")
        locality = 4 - level  # LLVM counts from the farthest cache
        e.builder.call(function, [address, _I32(0), _I32(locality), _I32(1)])  # to read, as data

    return emit


@intrinsic
def prefetch(_: Any, a: Any, a_at: Any) -> Any:
    """Into level 2, which has room for a whole walk's rows."""
    return types.void(a, types.int64), _prefetch(level=2)


@intrinsic
def prefetch_near(_: Any, a: Any, a_at: Any) -> Any:
    """Into level 1, for a row that is used a few rows later."""
    return types.void(a, types.int64), _prefetch(level=1)
