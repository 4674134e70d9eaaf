"""Numba's output as object code on disk, which a later process only has to link.

Numba's own cache first loads its whole compiler, which takes 0.7 s and 70 MB in every process,
and it notices changes to only one of a kernel's source files.
"""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from llvmlite import binding as llvm

from strumamba_dist.common.installation import cache_folder
from strumamba_dist.ops.simd.vectors import inlined

_WORDS = numba.types.CPointer(numba.types.int64)
_CHECKSUM_BYTES = 32
# Numba's calling convention starts with places for the result and for an exception.
_ENTRY = """
declare i32 @"{function}"(ptr, ptr, ptr)
define void @"{name}"(ptr %words) {{
    %result = alloca ptr
    %exception = alloca ptr
    %status = call i32 @"{function}"(ptr %result, ptr %exception, ptr %words)
    ret void
}}
"""

_linking = threading.Lock()
_engines: list[Any] = []  # they own the code


def address_of(label: str, sources: Iterable[Path], function: Callable[[Any], None]) -> int:
    """Of `function` as the C function `void (int64_t *)`. `sources` are all that it depends on."""
    digest = hashlib.sha256(repr((numba.__version__, _processor())).encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    name = f"{label}-{digest.hexdigest()[:16]}"
    with _linking:
        code = _kept(name, lambda: _compiled(name, function))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        return engine.get_function_address(name)


def has_wide_registers() -> bool:
    """AVX-512 holds sixteen vectors of 32 lanes. Other processors hold four or fewer."""
    return "+avx512f" in _processor()[2]


def _kept(name: str, compile_code: Callable[[], bytes]) -> bytes:
    """With nowhere to write, each process compiles for itself."""
    if not (folder := cache_folder("kernels")):
        return compile_code()
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            # Ranks that start together wait for one of them to compile.
            stack.enter_context(FileLock(folder / f"{name}.lock"))
        with suppress(OSError):
            stored = (folder / name).read_bytes()
            checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if hashlib.sha256(code).digest() == checksum:
                return code
        code = compile_code()
        with suppress(OSError):
            (folder / name).write_bytes(hashlib.sha256(code).digest() + code)
        return code


def _compiled(name: str, function: Callable[[Any], None]) -> bytes:
    dispatcher = inlined(function)
    dispatcher.compile((_WORDS,))
    module = llvm.parse_assembly(dispatcher.inspect_llvm((_WORDS,)))
    symbol = dispatcher.overloads[_WORDS,].fndesc.llvm_func_name
    module.link_in(llvm.parse_assembly(_ENTRY.format(name=name, function=symbol)))
    return _target().emit_object(module)


def _target() -> Any:
    triple, name, features = _processor()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(name, features, opt=3, jit=True)


@cache
def _processor() -> tuple[str, str, str]:
    """The host's, unless Numba's variables name another."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return llvm.get_process_triple(), name, os.environ.get("NUMBA_CPU_FEATURES", "")
    features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features
