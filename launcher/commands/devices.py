"""mokosh devices"""

from argparse import Namespace

from mokosh.engine import MokoshError, open_device
from mokosh.engine.backends import backend_names

from ..logs import logging_to_terminal


def execute(args: Namespace) -> None:
    with logging_to_terminal(quiet=True):
        for name in backend_names():
            try:
                print(f"{name:<8} {open_device(name).describe()}")
            except MokoshError as error:
                print(f"{name:<8} unavailable: {error}")
