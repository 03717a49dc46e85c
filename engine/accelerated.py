"""Units that have a run path for each kind of device."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from .array import Array
from .device import UserKernel
from .errors import WorkflowError
from .graph import Graph, emit, owned_by, recording
from .plan import Plan
from .unit import Unit


class AcceleratedUnit(Unit):
    """A unit with `numpy_run`, and perhaps `ocl_run` and `cuda_run`, each with its `*_init`.

    Lacking a path for the device, or with `force_numpy`, it runs `numpy_run` on the host, and
    its arrays are copied there and back as needed.

    Attributes:
        reads: The names of the Arrays that a run only reads.
        writes: The names of those that it changes. With neither given, it may change them all.
        recordable: True promises that the run path only emits ops and calls `launch`, the same
            way at every step. It is then called once, and the device replays what it did.
    """

    reads: ClassVar[tuple[str, ...]] = ()
    writes: ClassVar[tuple[str, ...]] = ()
    force_numpy = False
    _path = ""

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name)
        if force_numpy:
            self.force_numpy = True

    def numpy_init(self) -> None:
        """Called after `initialize` if `numpy_run` is the path taken."""

    def numpy_run(self) -> None:
        raise WorkflowError(f"{self.name} needs a numpy_run method.")

    def wake(self) -> None:
        """For a recordable unit: Python to run before its ops, when `step` reaches `wake_at`.

        It is first called at step 0. Unless it sets `wake_at`, it is called at every step.
        """
        self.wake_at = math.inf

    def build_kernel(self, source: Any, defines: Mapping[str, Any] | None = None) -> UserKernel:
        """Compile a kernel of the unit's own for the device, or take it from the cache.

        On the NumpyDevice, `source` is a function of ndarrays and numbers, for numba to compile,
        and `defines` are constants that it sees as globals.
        """
        return self.device.build_kernel(source, defines or {})

    def launch(self, kernel: UserKernel, *args: Array | float) -> None:
        """Run a kernel from `build_kernel`; in a recordable unit, put it on the tape."""
        changed = self._changed()
        writes = [x for x in args if isinstance(x, Array) and any(x is y for y in changed)]
        op = kernel.bind(args, writes)
        if recording():
            emit(op)
        else:
            with Graph() as graph:
                emit(op)
            Plan(graph, self.device, keep=writes).run()

    def prepare(self) -> Graph | None:
        """Choose the run path and call its init. A recordable unit returns what it records."""
        path = self.device.path
        if self.force_numpy or not hasattr(self, f"{path}_run"):
            path = "numpy"
        if path == "numpy" and type(self).numpy_run is AcceleratedUnit.numpy_run:
            self.numpy_run()
        self._path = path
        getattr(self, f"{path}_init", lambda: None)()
        for name in (*self.reads, *self.writes):
            if not isinstance(getattr(self, name, None), Array):
                raise WorkflowError(f'{self.name} reads or writes "{name}", which is no Array.')
        if not self.recordable:
            return None
        with Graph() as graph, owned_by(self):
            getattr(self, f"{path}_run")()
        if not graph.ops and not isinstance(self, OpUnit):
            raise WorkflowError(
                f"{self.name} says that it is recordable, but its {path}_run launches no kernel "
                "and emits no op. Use self.launch(), or leave recordable off."
            )
        return graph

    def run(self) -> None:
        if self._path == "numpy" and not self.device.shares_host_memory:
            for name in self.reads:
                getattr(self, name).map_read()
            for array in self._changed():
                array.map_write()
        getattr(self, f"{self._path}_run")()

    def _changed(self) -> list[Array]:
        if self.reads or self.writes:
            return [getattr(self, name) for name in self.writes]
        return list(self.arrays().values())


class OpUnit(AcceleratedUnit):
    """A recordable unit that gets all its run paths from one method, `emit`."""

    recordable = True

    def emit(self) -> None:
        """Call ops from `mokosh.kernels`. This runs once; the ops run at every step."""
        raise WorkflowError(f"{self.name} needs an emit method.")

    def numpy_run(self) -> None:
        self.emit()

    ocl_run = cuda_run = numpy_run
