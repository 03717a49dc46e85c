"""Units, workflows, arrays, devices, the op graph and its planner."""

from .accelerated import AcceleratedUnit, OpUnit
from .array import Array
from .autodiff import differentiable, gradients
from .backends import open_device
from .background import BackgroundRun
from .cpu.device import NumpyDevice
from .device import Device, Launch, Tape
from .errors import DeviceError, InputError, MokoshError, OutOfDeviceMemory, WorkflowError
from .gates import Condition, Flag
from .gpu.cuda import CUDADevice
from .gpu.opencl import OpenCLDevice
from .graph import Graph
from .jit import jit
from .jobs import JobUnit, Slave
from .keypaths import get_path, pop_path, set_path, walk_paths
from .plan import Plan
from .results import ResultStore
from .runs import RunFolder
from .unit import Countdown, Repeater, Unit
from .workflow import Event, Workflow

__all__ = [
    "AcceleratedUnit",
    "Array",
    "BackgroundRun",
    "CUDADevice",
    "Condition",
    "Countdown",
    "Device",
    "DeviceError",
    "Event",
    "Flag",
    "Graph",
    "InputError",
    "JobUnit",
    "Launch",
    "MokoshError",
    "NumpyDevice",
    "OpUnit",
    "OpenCLDevice",
    "OutOfDeviceMemory",
    "Plan",
    "Repeater",
    "ResultStore",
    "RunFolder",
    "Slave",
    "Tape",
    "Unit",
    "Workflow",
    "WorkflowError",
    "differentiable",
    "get_path",
    "gradients",
    "jit",
    "open_device",
    "pop_path",
    "set_path",
    "walk_paths",
]
