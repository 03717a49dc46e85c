"""The layers. A saved model can name any that is listed here."""

from .activations import GELU, LeakyReLU, ReLU, Sigmoid, Tanh
from .base import Layer
from .batch_norm import BatchNorm
from .dense import Dense
from .dropout import Dropout
from .images import AvgPool, Conv2d, GlobalAvgPool, GlobalMaxPool, MaxPool

__all__ = [
    "GELU",
    "AvgPool",
    "BatchNorm",
    "Conv2d",
    "Dense",
    "Dropout",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "Layer",
    "LeakyReLU",
    "MaxPool",
    "ReLU",
    "Sigmoid",
    "Tanh",
]
