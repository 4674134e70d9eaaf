"""Compile a kernel at its first use, and run its tasks on PyTorch's threads."""

import ctypes
import inspect
import itertools
from array import array
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from numba import types

from strumamba_dist.ops.simd.machine_code import address_of
from strumamba_dist.ops.simd.memory import Floats, Indices, Matrix, Rows
from strumamba_dist.ops.simd.vectors import INT64, inlined, operation

# A call is an array of words: these four, then the operands.
_NEXT_TASK, _TASKS, _NEXT_SCRATCH, _SCRATCH_BYTES = range(4)
_HEADER = 4
_DTYPES = {Floats: torch.float32, Indices: torch.int64}
_ITEM_BYTES = {torch.float32: 4, torch.bfloat16: 2}
_ABSENT = (0, 4, 0, 0, 0, 0, 0)


class Kernel:
    """Decorates `def body(task, scratch, *operands)`, with operands annotated as `Rows`, `Matrix`,
    `Floats`, `Indices` or `int`. Tasks write to separate places, so no result depends on threads.
    """

    def __init__(self, body: Any) -> None:
        self._body = body
        self._kinds = [p.annotation for p in inspect.signature(body).parameters.values()][2:]

    def __call__(self, tasks: int, *operands: Any, scratch: int = 0) -> None:
        """Run tasks 0 to `tasks` - 1. Each thread has `scratch` floats, not cleared."""
        threads = min(torch.get_num_threads(), tasks)
        scratch += -scratch % 16  # threads share no cache line
        memory = (
            torch.empty(threads * scratch, dtype=torch.float32, device="cpu") if scratch else None
        )
        words = [0, tasks, 0 if memory is None else memory.data_ptr(), 4 * scratch]
        for kind, operand in zip(self._kinds, operands, strict=True):
            if kind is int:
                words.append(operand)
            elif kind is Rows:
                words += _ABSENT if operand is None else _describe(operand)
            elif kind is Matrix:
                words += _ABSENT if operand is None else _describe_matrix(operand)
            elif operand.dtype is _DTYPES[kind] and operand.is_contiguous() and operand.is_cpu:
                words.append(operand.data_ptr())
            else:
                raise TypeError(f"{self._body.__name__} needs contiguous {_DTYPES[kind]}")
        call = array("q", words)
        if threads > 1 and (on_threads := _openmp()):
            on_threads(self._compiled, call.buffer_info()[0], threads, 0)
        else:
            self._compiled(call.buffer_info()[0])

    @cached_property
    def _compiled(self) -> Any:
        body = inlined(self._body)
        operands = _unpacker([Rows if kind is Matrix else kind for kind in self._kinds])

        def work(call):
            scratch = _as_floats(_take(call, _NEXT_SCRATCH, call[_SCRATCH_BYTES]))
            task = _take(call, _NEXT_TASK, 1)
            while task < call[_TASKS]:
                body(*operands(task, scratch, call))
                task = _take(call, _NEXT_TASK, 1)

        op = Path(inspect.getfile(self._body)).parent
        sources = [*op.glob("*.py"), *Path(__file__).parent.glob("*.py")]
        address = address_of(f"{op.name}.{self._body.__name__}", sources, work)
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


def _describe(tensor: torch.Tensor) -> tuple[int, ...]:
    """Missing axes come first."""
    shape, strides = tensor.shape, tensor.stride()
    if not tensor.is_cpu or (strides[-1] != 1 and shape[-1] != 1):
        raise TypeError("a kernel needs CPU tensors with dense columns")
    start = tensor.data_ptr(), _ITEM_BYTES[tensor.dtype]
    if len(shape) == 3:
        return *start, strides[0], strides[1], *shape
    if len(shape) == 2:
        return *start, 0, strides[0], 1, *shape
    (columns,) = shape
    return *start, 0, 0, 1, 1, columns


def _describe_matrix(tensor: torch.Tensor) -> tuple[int, ...]:
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise TypeError("a kernel needs a contiguous CPU tensor")
    columns = tensor.shape[-1]
    rows = tensor.numel() // columns
    return tensor.data_ptr(), _ITEM_BYTES[tensor.dtype], 0, columns, 1, rows, columns


@operation
def _take(_, call, word, amount):
    """Add to a word atomically, and return what it was."""

    def generate(context, builder, signature, values):
        return builder.atomic_rmw(
            "add", builder.gep(values[0], [values[1]]), values[2], "monotonic"
        )

    return types.int64(call, types.int64, types.int64), generate


@operation
def _as_floats(_, address):
    def generate(context, builder, signature, values):
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.float32)(address), generate


def _unpacker(kinds: list) -> Any:
    numba_types = {
        Rows: types.NamedUniTuple(types.int64, len(Rows._fields), Rows),
        Floats: types.CPointer(types.float32),
        Indices: types.CPointer(types.int64),
        int: types.int64,
    }

    def generate(context, builder, signature, values):
        *members, call = values
        words = (builder.load(builder.gep(call, [INT64(i)])) for i in itertools.count(_HEADER))
        for kind in kinds:
            if kind is Rows:
                fields = [next(words) for _ in Rows._fields]
                members.append(context.make_tuple(builder, numba_types[Rows], fields))
            elif kind is int:
                members.append(next(words))
            else:
                pointer = context.get_value_type(numba_types[kind])
                members.append(builder.inttoptr(next(words), pointer))
        return context.make_tuple(builder, signature.return_type, members)

    @operation
    def operands(_, task, scratch, call):
        members = types.Tuple([task, scratch, *(numba_types[kind] for kind in kinds)])
        return members(task, scratch, call), generate

    return operands


@cache
def _openmp() -> Callable[..., None] | None:
    """PyTorch's own pool. Its threads spin between ops, and would slow a second pool's."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        parallel.restype = None
    return parallel
