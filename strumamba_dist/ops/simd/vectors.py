"""A vector of float32 lanes as a Numba type. LLVM maps it to the processor's own registers.

Nothing is reordered or fused unless written so, and a lane's result never depends on where in a
loop, or in a batch, it was computed. Comparisons give masks, and numbers stand for all lanes.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

FLOAT, INT32, INT64, BIT = ir.FloatType(), ir.IntType(32), ir.IntType(64), ir.IntType(1)

# Kernels allocate nothing, and a division by zero gives what it gives in PyTorch.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "forceinline": True}
_NOT_CALLED_FROM_PYTHON: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inlined: Callable[..., Any] = partial(njit, **_OPTIONS, **_NOT_CALLED_FROM_PYTHON)
operation: Callable[..., Any] = intrinsic(prefer_literal=True)


class Vector(types.Type):
    element: ir.Type = FLOAT

    def __init__(self, lanes: int) -> None:
        self.lanes, self.llvm = lanes, ir.VectorType(self.element, lanes)
        super().__init__(f"{type(self).__name__}{lanes}")


class Mask(Vector):
    element = BIT


@register_model(Vector)
@register_model(Mask)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def spread(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.VectorType(scalar.type, lanes)(None)
    first = builder.insert_element(empty, scalar, INT32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(INT32, lanes)(None))


def call_llvm(builder: Any, name: str, result: ir.Type, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _lanes(kinds: Any) -> int | None:
    return next((kind.lanes for kind in kinds if isinstance(kind, Vector)), None)


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's code generator for `emit(builder, *vectors)`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = _lanes((*signature.args, signature.return_type))
        assert lanes
        vectors = [
            value
            if isinstance(kind, Vector)
            else spread(builder, context.cast(builder, value, kind, types.float32), lanes)
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return emit(builder, *vectors)

    return generate


def _define(symbols: tuple, result: type[Vector], emit: Callable[..., Any]) -> None:
    class Typing(AbstractTemplate):
        def generic(self, kinds: Any, _: Any) -> Any:
            return (lanes := _lanes(kinds)) and result(lanes)(*kinds)

    for symbol in symbols:
        infer_global(symbol)(type("Typing", (Typing,), {}))
        for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(symbol, *kinds)(_lanewise(emit))


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


_define((operator.add, operator.iadd), Vector, ir.IRBuilder.fadd)
_define((operator.sub, operator.isub), Vector, ir.IRBuilder.fsub)
_define((operator.mul, operator.imul), Vector, ir.IRBuilder.fmul)
_define((operator.truediv,), Vector, ir.IRBuilder.fdiv)
_define((operator.lt,), Mask, _comparison("<"))
_define((operator.le,), Mask, _comparison("<="))
_define((operator.gt,), Mask, _comparison(">"))
_define((operator.ge,), Mask, _comparison(">="))


@operation
def stay_apart(_):
    """Keep the calling function out of its callers. Inside a large kernel, LLVM would leave a hot
    loop no registers for its constants.
    """

    def generate(context, builder, signature, values):
        builder.function.attributes.discard("alwaysinline")
        builder.function.attributes.add("noinline")

    return types.none(), generate


@operation
def full(_, value, lanes):
    if isinstance(lanes, types.IntegerLiteral):
        return Vector(lanes.literal_value)(value, lanes), _lanewise(lambda _, vector, __: vector)


@operation
def fma(_, a, b, c):
    """a * b + c, rounded once where the processor can."""
    lanes = _lanes((a, b, c))

    def emit(builder, *vectors):
        return call_llvm(builder, f"llvm.fmuladd.v{lanes}f32", vectors[0].type, *vectors)

    return Vector(lanes)(a, b, c), _lanewise(emit)


@operation
def square_root(_, vector):
    def emit(builder, value):
        return call_llvm(builder, f"llvm.sqrt.v{vector.lanes}f32", value.type, value)

    return vector(vector), _lanewise(emit)


@operation
def where(_, mask, chosen, otherwise):
    return Vector(mask.lanes)(mask, chosen, otherwise), _lanewise(ir.IRBuilder.select)


@inlined
def at_least(vector, floor):
    """A NaN in `vector` stays, and one in `floor` is ignored. So too in `at_most`."""
    return where(floor > vector, floor, vector)


@inlined
def at_most(vector, ceiling):
    return where(ceiling < vector, ceiling, vector)


@operation
def shifted_to_exponent(_, vector):
    """The float whose exponent field is the lowest bits of each lane."""

    def emit(builder, value):
        integers = ir.VectorType(INT32, vector.lanes)
        shifted = builder.shl(builder.bitcast(value, integers), integers([23] * vector.lanes))
        return builder.bitcast(shifted, value.type)

    return vector(vector), _lanewise(emit)


@operation
def lane_numbers(_, lanes):
    if isinstance(lanes, types.IntegerLiteral):
        vector = Vector(lanes.literal_value)
        return vector(lanes), lambda *_: vector.llvm(list(map(float, range(vector.lanes))))


def _shuffled(builder: Any, first: Any, second: Any, order: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(order))(list(order)))


def _halves(builder: Any, vector: Any) -> tuple[Any, Any]:
    half = vector.type.count // 2
    low, high = (_shuffled(builder, vector, vector, range(at, at + half)) for at in (0, half))
    return low, high


def _reduction(combine: Callable[..., Any]) -> Any:
    def emit(builder, vector):
        while vector.type.count > 1:
            vector = combine(builder, *_halves(builder, vector))
        return builder.extract_element(vector, INT32(0))

    return operation(lambda _, vector: (types.float32(vector), _lanewise(emit)))


total = _reduction(ir.IRBuilder.fadd)
largest = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@operation
def halves(_, vector):
    pair = types.UniTuple(Vector(vector.lanes // 2), 2)

    def generate(context, builder, signature, values):
        return context.make_tuple(builder, pair, _halves(builder, *values))

    return pair(vector), generate


@operation
def unzipped(_, first, second):
    """The even lanes of `first` and then `second`; and their odd lanes."""
    pair = types.UniTuple(first, 2)

    def generate(context, builder, signature, values):
        parts = [
            _shuffled(builder, values[0], values[1], range(at, 2 * first.lanes, 2)) for at in (0, 1)
        ]
        return context.make_tuple(builder, pair, parts)

    return pair(first, second), generate


@operation
def as_bits(_, mask):
    """Lane i of at most 64 becomes bit i of an integer."""

    def emit(builder, value):
        return builder.zext(builder.bitcast(value, ir.IntType(mask.lanes)), INT64)

    return types.int64(mask), _lanewise(emit)


@operation
def count_bits(_, bits):
    return types.int64(types.int64), lambda _, builder, __, values: builder.ctpop(*values)


@operation
def lowest_bit(_, bits):
    return types.int64(types.int64), lambda _, builder, __, values: builder.cttz(*values, BIT(0))


def _bit_cast(signature: Any, target: ir.Type) -> Any:
    return operation(lambda _, value: (signature, lambda _, b, __, v: b.bitcast(*v, target)))


float_of_bits = _bit_cast(types.float32(types.int32), FLOAT)
bits_of_float = _bit_cast(types.int32(types.float32), INT32)
# Numba computes in float64 wherever a Python number takes part.
single = types.float32
