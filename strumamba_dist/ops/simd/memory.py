"""How kernels see tensors, and move vectors to and from them. No index is checked."""

from typing import Annotated, Any, NamedTuple

from llvmlite import ir
from numba import types

from strumamba_dist.ops.simd.vectors import (
    FLOAT,
    INT32,
    INT64,
    Vector,
    call_llvm,
    operation,
    spread,
)

# Contiguous tensors, indexed as if flat.
Floats = Annotated[Any, "float32"]
Indices = Annotated[Any, "int64"]

_INT16 = ir.IntType(16)


class Rows(NamedTuple):
    """A (batch, rows, columns) tensor of float32 or bfloat16, dense in its columns.

    The type is looked up as the kernel runs, so one compiled kernel serves every mix of types.
    An absent tensor has no columns.
    """

    address: int
    item_bytes: int
    batch_stride: int
    row_stride: int
    batch: int
    rows: int
    columns: int


# A contiguous tensor as `Rows`, with all axes but the last as the rows of one batch.
Matrix = Annotated[Rows, "flattened"]


@operation
def offset(_, pointer, index):
    """The same memory, from `index` on."""
    return pointer(pointer, types.int64), lambda _, builder, __, v: builder.gep(v[0], [v[1]])


@operation
def as_integers(_, pointer):
    """Scratch memory as int32."""

    def generate(context, builder, signature, values):
        return builder.bitcast(values[0], INT32.as_pointer())

    return types.CPointer(types.int32)(pointer), generate


@operation
def load(_, pointer, index, lanes):
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(lanes.literal_value)

    def generate(context, builder, signature, values):
        place = builder.bitcast(builder.gep(values[0], [values[1]]), vector.llvm.as_pointer())
        return builder.load(place, align=4)

    return vector(pointer, types.int64, lanes), generate


@operation
def store(_, pointer, index, vector):
    def generate(context, builder, signature, values):
        place = builder.bitcast(builder.gep(values[0], [values[1]]), vector.llvm.as_pointer())
        builder.store(values[2], place, align=4)

    return types.none(pointer, types.int64, vector), generate


@operation
def read(_, tensor, b, row, column, lanes):
    """`lanes` columns as float32. Those past the last column, or of an absent tensor, are zero."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(lanes.literal_value)

    def generate(context, builder, signature, values):
        place = _Place(builder, *values[:4], vector.lanes)
        integers = ir.VectorType(INT32, vector.lanes)
        with builder.if_else(place.is_bfloat16) as (narrow, wide):
            with narrow:
                bits = builder.shl(builder.zext(place.load(_INT16), integers), place.each(16))
                widened, narrow_end = builder.bitcast(bits, vector.llvm), builder.block
            with wide:
                loaded, wide_end = place.load(FLOAT), builder.block
        return _either(builder, (widened, narrow_end), (loaded, wide_end))

    return vector(tensor, types.int64, types.int64, types.int64, lanes), generate


@operation
def write(_, tensor, b, row, column, vector):
    """Lanes past the last column are dropped. bfloat16 is rounded to the nearest, ties to even."""

    def generate(context, builder, signature, values):
        place, value = _Place(builder, *values[:4], vector.lanes), values[4]
        with builder.if_else(place.is_bfloat16) as (narrow, wide):
            with narrow:
                bits = builder.bitcast(value, ir.VectorType(INT32, vector.lanes))
                odd = builder.and_(builder.lshr(bits, place.each(16)), place.each(1))
                bits = builder.add(builder.add(bits, place.each(0x7FFF)), odd)
                is_nan = builder.fcmp_unordered("uno", value, value)
                bits = builder.select(
                    is_nan, place.each(0x7FC0), builder.lshr(bits, place.each(16))
                )
                place.store(builder.trunc(bits, ir.VectorType(_INT16, vector.lanes)))
            with wide:
                place.store(value)

    return types.none(tensor, types.int64, types.int64, types.int64, vector), generate


class _Place:
    """The code that addresses `lanes` columns of a `Rows`."""

    def __init__(self, builder: Any, tensor: Any, b: Any, row: Any, column: Any, lanes: int):
        self._builder, self._lanes = builder, lanes
        rows = Rows(*(builder.extract_value(tensor, i) for i in range(len(Rows._fields))))
        start = builder.add(builder.mul(b, rows.batch_stride), builder.mul(row, rows.row_stride))
        self._address, self._index = rows.address, builder.add(start, column)
        self._left = builder.sub(rows.columns, column)
        self.is_bfloat16 = builder.icmp_signed("==", rows.item_bytes, INT64(2))

    def each(self, value: int) -> Any:
        return ir.VectorType(INT32, self._lanes)([value] * self._lanes)

    def load(self, element: ir.Type) -> Any:
        builder, pointer = self._builder, self._pointer(element)
        vector = ir.VectorType(element, self._lanes)
        with self._by_length() as (whole, part):
            with whole:
                plain = builder.load(pointer, align=2), builder.block
            with part:
                arguments = pointer, INT32(2), self._mask(), vector(None)
                masked = call_llvm(builder, self._name("load", element), vector, *arguments)
                masked_end = builder.block
        return _either(builder, plain, (masked, masked_end))

    def store(self, value: Any) -> None:
        builder, element = self._builder, value.type.element
        pointer = self._pointer(element)
        with self._by_length() as (whole, part):
            with whole:
                builder.store(value, pointer, align=2)
            with part:
                arguments = value, pointer, INT32(2), self._mask()
                call_llvm(builder, self._name("store", element), ir.VoidType(), *arguments)

    def _by_length(self) -> Any:
        # Masked moves are slow without AVX-512, so whole vectors do without.
        whole = self._builder.icmp_signed(">=", self._left, INT64(self._lanes))
        return self._builder.if_else(whole, likely=True)

    def _pointer(self, element: ir.Type) -> Any:
        builder = self._builder
        first = builder.gep(builder.inttoptr(self._address, element.as_pointer()), [self._index])
        return builder.bitcast(first, ir.VectorType(element, self._lanes).as_pointer())

    def _mask(self) -> Any:
        numbers = ir.VectorType(INT32, self._lanes)(list(range(self._lanes)))
        left = spread(self._builder, self._builder.trunc(self._left, INT32), self._lanes)
        return self._builder.icmp_signed("<", numbers, left)

    def _name(self, move: str, element: ir.Type) -> str:
        return f"llvm.masked.{move}.v{self._lanes}{'f32' if element == FLOAT else 'i16'}.p0"


def _either(builder: Any, *branches: tuple[Any, Any]) -> Any:
    joined = builder.phi(branches[0][0].type)
    for value, block in branches:
        joined.add_incoming(value, block)
    return joined
