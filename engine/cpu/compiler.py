"""Compiles IR with llvmlite, keeps the machine code on disk, and loads it."""

import ctypes
import functools
import hashlib
import threading
from typing import Any

from ..cache import compiled
from ..errors import DeviceError
from .target import Target

CACHE_VERSION = 1
SHELF = f"kernels-v{CACHE_VERSION}"

_lock = threading.Lock()
_addresses: dict[str, int] = {}


def load_function(text: str, name: str, target: Target) -> int:
    """The address of the function `name`, which `text` defines. Equal texts are loaded once."""
    import llvmlite.binding as llvm

    identity = (CACHE_VERSION, llvm.llvm_version_info, target.triple, target.cpu, target.features)
    key = hashlib.sha256(f"{identity}{name}{text}".encode()).hexdigest()[:32]
    symbol = f"{name}_{key}"
    with _lock:
        if key not in _addresses:
            renamed = text.replace(f"@{name}(", f"@{symbol}(")
            code = compiled(SHELF, key, lambda: compile_object(renamed, target))
            engine = _engine(target.triple, target.cpu, target.features)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[key] = engine.get_function_address(symbol)
        return _addresses[key]


def compile_object(text: str, target: Target) -> bytes:
    """Machine code for any target, this machine or not."""
    machine, module = _optimized(text, target)
    return bytes(machine.emit_object(module))


def assembly(text: str, target: Target) -> str:
    machine, module = _optimized(text, target)
    return str(machine.emit_assembly(module))


def _optimized(text: str, target: Target) -> tuple[Any, Any]:
    """The IR is written as it should run, so few passes are needed, and they are quick."""
    import llvmlite.binding as llvm

    machine = _machine(target.triple, target.cpu, target.features)
    try:
        module = llvm.parse_assembly(text, llvm.create_context())
        module.verify()
    except RuntimeError as error:
        raise DeviceError(f"LLVM refused a kernel: {error}") from error
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine, module


def _new_machine(triple: str, cpu: str, features: str) -> Any:
    import llvmlite.binding as llvm

    if triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu,
        features=features,
        opt=2,
        reloc="static" if triple.startswith("x86_64") else "default",
        codemodel="jitdefault",
        jit=True,
    )


_machine = functools.cache(_new_machine)


@functools.cache
def _engine(triple: str, cpu: str, features: str) -> Any:
    import llvmlite.binding as llvm

    module = llvm.parse_assembly("", llvm.create_context())
    engine = llvm.create_mcjit_compiler(module, _new_machine(triple, cpu, features))
    # Never freed: worker threads are still inside its code when the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
