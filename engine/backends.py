"""Finding and choosing devices."""

from collections.abc import Callable
from importlib.metadata import entry_points

from .cpu.device import NumpyDevice
from .device import Device
from .errors import DeviceError, InputError, suggest

_NOT_BUILT = ("opencl", "cuda")


def backend_names() -> list[str]:
    """Every backend that `open_device` knows by name, whether or not it can run here."""
    plugins = [entry.name for entry in entry_points(group="mokosh.backends")]
    return list(dict.fromkeys(["numpy", *_NOT_BUILT, *plugins]))


def open_device(backend: str = "auto", index: int = 0, threads: int | None = None) -> Device:
    """The device number `index` of a backend; if there is none, the error says why.

    `threads` defaults to the cores that this process may use.
    """
    if backend in ("auto", "numpy"):
        return NumpyDevice(index=index, threads=threads)
    for entry in entry_points(group="mokosh.backends", name=backend):
        try:
            factory: Callable[..., Device] = entry.load()
        except ImportError as error:
            raise DeviceError(f"the {backend} backend cannot be imported: {error}.") from error
        return factory(index=index, threads=threads)
    if backend in _NOT_BUILT:
        raise InputError(f"this version of Mokosh has no {backend} backend. Use --backend numpy.")
    raise InputError(f'there is no backend "{backend}". {suggest(backend, backend_names())}')
