"""Layers, losses, solvers, schedules and the Trainer."""

from .layers import (
    GELU,
    AvgPool,
    BatchNorm,
    Conv2d,
    Dense,
    Dropout,
    GlobalAvgPool,
    GlobalMaxPool,
    Layer,
    LeakyReLU,
    MaxPool,
    ReLU,
    Sigmoid,
    Tanh,
)
from .losses import MSE, BinaryCrossEntropy, CrossEntropy, Loss
from .model import Model
from .recipes import suitable_trainer
from .schedules import Constant, Cosine, Step, WarmUp
from .solvers import SGD, AdamW
from .trainer import Trainer

__all__ = [
    "GELU",
    "MSE",
    "SGD",
    "AdamW",
    "AvgPool",
    "BatchNorm",
    "BinaryCrossEntropy",
    "Constant",
    "Conv2d",
    "Cosine",
    "CrossEntropy",
    "Dense",
    "Dropout",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "Layer",
    "LeakyReLU",
    "Loss",
    "MaxPool",
    "Model",
    "ReLU",
    "Sigmoid",
    "Step",
    "Tanh",
    "Trainer",
    "WarmUp",
    "suitable_trainer",
]
