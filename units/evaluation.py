"""One pass of the network over a split, with nothing learned."""

from collections.abc import Sequence

from mokosh.engine import OpUnit, Workflow
from mokosh.loaders import FullBatchLoader

from .layers import Layer
from .losses import Loss
from .metrics import Metrics

LEAST_BATCH = 64  # smaller batches leave the kernels' tiles half empty


class Forward(OpUnit):
    """The layers and the loss, as they are applied outside training, on the same weights."""

    def __init__(self, layers: Sequence[Layer], loss: Loss) -> None:
        super().__init__()
        self._layers, self._loss = layers, loss

    def emit(self) -> None:
        self.outputs = self.batch["x"]
        for layer in self._layers:
            self.outputs = layer.forward(self.outputs, training=False)
        self.value = self._loss.measure(self.outputs, self.batch)


class Evaluation(Workflow):
    """Each run scores one split. If the split is empty, it does nothing and has no `metrics`."""

    def __init__(
        self, loader: FullBatchLoader, split: str, layers: Sequence[Layer], loss: Loss
    ) -> None:
        super().__init__(name=split)
        self._loader, self._split, self._layers, self._loss = loader, split, layers, loss
        self.metrics: Metrics | None = None

    def initialize(self) -> None:
        loader = self._loader
        if not len(loader.splits[self._split]):
            self.end.link_from(self.start)
            return
        feed = loader.feed(self._split, max(loader.batch_size, LEAST_BATCH))
        forward = Forward(self._layers, self._loss).link_attrs(feed, "batch")
        self.metrics = Metrics(self._loss).link_attrs(forward, "value", "outputs")
        self.metrics.link_attrs(feed, "batch", "rows").link_attrs(loader, "target_normalizer")
        self.end.link_from(self.loop(feed, forward, self.metrics, until=feed.epoch_ended))
