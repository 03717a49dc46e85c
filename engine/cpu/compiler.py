"""Has kernels compiled, on several cores if they are many; keeps the code on disk, and loads it."""

import ctypes
import functools
import hashlib
import json
import logging
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..cache import announce_compiling, recall, remember
from ..errors import DeviceError
from . import codegen
from .target import Target

CACHE_VERSION = 1
SHELF = f"kernels-v{CACHE_VERSION}"
TEXT_A_HELPER = 400_000  # characters that wait: about a third of a second, which repays its start
MOST_HELPERS = 7
IDLE_SECONDS = 1.0  # a helper stays for so long, as another plan often follows

_lock = threading.Lock()


class Function:
    """A function in LLVM IR, which is compiled when its address is asked for, or sooner."""

    def __init__(self, text: str, name: str, key: str, target: Target) -> None:
        self._key, self._symbol = key, f"{name}_{key}"
        self._machine = _machine_of(target)
        self._code, self._turn = recall(SHELF, key), threading.Lock()
        self.text = "" if self._code else text.replace(f"@{name}(", f"@{self._symbol}(")
        self._address = 0

    def compile(self, compiler: Callable[[str, codegen.Machine], bytes]) -> None:
        with self._turn:
            if self.text:
                announce_compiling()
                self._code = remember(SHELF, self._key, compiler(self.text, self._machine))
                self.text = ""

    @property
    def address(self) -> int:
        if not self._address:
            self._load()
        return self._address

    def _load(self) -> None:
        import llvmlite.binding as llvm

        self.compile(_compile_here)
        with _lock:
            if not self._address:
                engine = _engine(self._machine)
                engine.add_object_file(llvm.ObjectFileRef.from_data(self._code))
                engine.finalize_object()
                self._address, self._code = engine.get_function_address(self._symbol), None


class _Backlog:
    """Functions that wait to be compiled, and threads that hand them to processes of their own."""

    def __init__(self) -> None:
        self._waiting = queue.SimpleQueue[Function]()
        self._helpers: list[threading.Thread] = []
        self._characters, self._helpers_work = 0, True

    def add(self, function: Function, cores: int) -> None:
        self._waiting.put(function)
        self._characters += len(function.text)
        self._helpers = [helper for helper in self._helpers if helper.is_alive()]
        wanted = min(cores - 1, MOST_HELPERS, self._characters // TEXT_A_HELPER)
        if self._helpers_work and len(self._helpers) < wanted:
            self._helpers.append(threading.Thread(target=self._help, name="mokosh", daemon=True))
            self._helpers[-1].start()

    def work_off(self) -> None:
        self._characters = 0
        with suppress(queue.Empty):
            while True:
                function = self._waiting.get_nowait()
                with suppress(DeviceError):  # it is raised where the address is asked for
                    function.compile(_compile_here)

    def _help(self) -> None:
        """What a helper fails at is still to be compiled when its address is asked for."""
        command = [sys.executable, "-P", codegen.__file__, *map(os.path.abspath, sys.path)]
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        folder = os.path.dirname(codegen.__file__)  # Windows deletes no folder with a process in it
        try:
            with subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=nowhere, cwd=folder
            ) as process:
                try:
                    while True:
                        function = self._waiting.get(timeout=IDLE_SECONDS)
                        function.compile(functools.partial(_compile_in, process))
                finally:
                    process.kill()
        except queue.Empty:
            pass
        except (OSError, ValueError) as error:
            self._helpers_work = False
            logging.getLogger("mokosh").debug("kernels are compiled on one core: %r", error)


_functions: dict[str, Function] = {}
_backlog = _Backlog()


def function_of(text: str, name: str, target: Target, cores: int = 1) -> Function:
    """The function `name`, which `text` defines. Equal texts give the same one.

    Args:
        cores: On how many it and others may be compiled meanwhile, until `compile_waiting`.
    """
    import llvmlite.binding as llvm

    identity = (CACHE_VERSION, llvm.llvm_version_info, target.triple, target.cpu, target.features)
    key = hashlib.sha256(f"{identity}{name}{text}".encode()).hexdigest()[:32]
    with _lock:
        if key not in _functions:
            _functions[key] = function = Function(text, name, key, target)
            # In a frozen program, sys.executable is that program, and no Python.
            if function.text and cores > 1 and not hasattr(sys, "frozen"):
                _backlog.add(function, cores)
        return _functions[key]


def compile_waiting() -> None:
    """Take part in compiling, until no function waits for its turn."""
    _backlog.work_off()


def load_function(text: str, name: str, target: Target) -> int:
    """The address of the function `name`, which `text` defines."""
    return function_of(text, name, target).address


def compile_object(text: str, target: Target) -> bytes:
    """Machine code for any target, this machine or not."""
    return _compile_here(text, _machine_of(target))


def assembly(text: str, target: Target) -> str:
    machine = _machine_of(target)
    return str(codegen.target_machine(machine).emit_assembly(codegen.optimized(text, machine)))


def _machine_of(target: Target) -> codegen.Machine:
    return target.triple, target.cpu, target.features


def _compile_here(text: str, machine: codegen.Machine) -> bytes:
    try:
        return codegen.object_code(text, machine)
    except RuntimeError as error:
        raise DeviceError(f"LLVM refused a kernel: {error}") from error


def _compile_in(process: subprocess.Popen[bytes], text: str, machine: codegen.Machine) -> bytes:
    assert process.stdin is not None and process.stdout is not None
    codegen.send(process.stdin, json.dumps([text, *machine]).encode())
    return codegen.receive(process.stdout)


@functools.cache
def _engine(machine: codegen.Machine) -> Any:
    import llvmlite.binding as llvm

    module = llvm.parse_assembly("", llvm.create_context())
    engine = llvm.create_mcjit_compiler(module, codegen.new_target_machine(machine))
    # Never freed: worker threads are still inside its code when the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
