"""The command line and its configuration."""

from .cli import main

__all__ = ["main"]
