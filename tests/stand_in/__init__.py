"""Loads the stand-in for NVIDIA's driver (libcuda.cpp) into this process."""

import ctypes
import functools
import hashlib
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path

from mokosh.engine import CUDADevice
from mokosh.engine.cache import cache_key, recall, remember
from mokosh.engine.gpu import cuda

HERE = Path(__file__).parent
OUT_OF_MEMORY, ILLEGAL_ADDRESS = 2, 700
WAITS = re.compile(r"BARRIER;|__syncthreads\(\);(?! \\)|LAST\(\d|__shfl_|__syncwarp|__barrier_")


def compile_library(source, target, *flags):
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-w", "-x", "c++", "-", "-x", "none"]

    def build():
        subprocess.run([*command, *flags, "-o", target], input=source, text=True, check=True)
        return target.read_bytes()

    options = [flag for flag in flags if isinstance(flag, str)]  # a path differs in each process
    key = cache_key(options, (HERE / "twin.h").read_text(), source)
    target.write_bytes(recall("stand-in", key) or remember("stand-in", key, build()))


def unsupported_by_stand_in(source):
    """pycuda links to far more of the driver than is ever called here."""
    spec = importlib.util.find_spec("pycuda")
    if spec is None:
        return ""
    (module,) = Path(spec.origin).parent.glob("_driver*.so")
    needed = set(re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", module.read_bytes()))
    missing = sorted(name for name in map(bytes.decode, needed) if f"int {name}(" not in source)
    return "".join(f'extern "C" int {name}() {{ return 801; }}\n' for name in missing)


class StandIn:
    def __init__(self):
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        self.path, source = self.folder / "libcuda.so.1", (HERE / "libcuda.cpp").read_text()
        # A fortified longjmp refuses to go to another stack.
        flags = ["-O1", "-U_FORTIFY_SOURCE", "-Wl,-soname,libcuda.so.1", "-ldl"]
        compile_library(source + unsupported_by_stand_in(source), self.path, *flags)
        self._library = ctypes.CDLL(str(self.path))
        self._library.stand_in_complaints.restype = ctypes.c_char_p
        self._library.stand_in_used.restype = ctypes.c_size_t
        self._registry = ctypes.PyDLL(str(self.path))  # keeps the GIL, for callers on threads
        cuda.TIMED_REPEATS = 1  # its clock is made up, and its kernels are slow
        image = CUDADevice._image

        def image_with_twin(device, source, options):
            return self.add_twin(image(device, source, options), source)

        CUDADevice._image = image_with_twin

    def add_twin(self, cubin, source):
        twin = self.folder / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
        if not twin.exists():
            names = re.findall(r"(?:KERNEL|__global__) void (?:THREADS\(\d+\) )?(\w+)\(", source)
            waits = bool(WAITS.search(source))
            text = f'#include "{HERE / "twin.h"}"\n{source}\nbool waits = {int(waits)};\n'
            for name in names:
                text += f'extern "C" void twin_{name}(const char *x) {{ call({name}, x); }}\n'
            # A misaligned vector would fault on a GPU, and so it does here.
            strict = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
            flags = ["-O1", "-ffp-contract=off", "-fno-strict-aliasing", *strict, self.path]
            compile_library(text, twin, *flags)
        self._registry.stand_in_twin(cubin, ctypes.c_size_t(len(cubin)), bytes(twin))
        return cubin

    def configure(self, architecture=90, memory=2**32):
        self._library.stand_in_configure(architecture, ctypes.c_size_t(memory))

    def fail(self, function, nth, code=OUT_OF_MEMORY, times=1):
        """Make `times` calls of a function fail, from the `nth` from now; 0 takes that back."""
        nth, times = ctypes.c_long(nth), ctypes.c_long(times)
        self._library.stand_in_fail(function.encode(), nth, code, times)

    def used(self):
        return self._library.stand_in_used()

    def count(self, function):
        return self._library.stand_in_count(function.encode())

    def complaints(self):
        return self._library.stand_in_complaints().decode()


load = functools.cache(StandIn)
