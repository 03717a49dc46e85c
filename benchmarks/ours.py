"""The reference networks of peers.py, built and trained through the public Trainer."""

from mokosh.engine import Countdown
from mokosh.loaders import Dataset, FullBatchLoader
from mokosh.units import SGD, BatchNorm, Conv2d, Dense, MaxPool, ReLU, Tanh, Trainer

MAKERS = {
    "conv": lambda filters, size, padding: Conv2d(filters, size, padding=padding),
    "dense": Dense,
    "bn": BatchNorm,
    "relu": ReLU,
    "tanh": Tanh,
    "pool": lambda: MaxPool(2),
}


def layers_of(spec):
    return [MAKERS[x]() if isinstance(x, str) else MAKERS[x[0]](*x[1:]) for x in spec]


class Pause(Countdown):
    def run(self):
        super().run()
        if self.done:
            self.workflow.stop()


def trainer_slice(batch, spec, x, y, steps, **options):
    """A function that trains for `steps` more steps, and returns how many samples that was.

    Unlike the peers, the Trainer also normalises, shuffles and keeps metrics in that time.
    """
    loader = FullBatchLoader(Dataset.from_arrays(x, y), batch, drop_last=True)
    trainer = Trainer(loader, layers_of(spec), solver=SGD(0.01, momentum=0.9), epochs=10**6)
    trainer.insert(Pause(steps), after=trainer.metrics)
    trainer.results = dict  # a run hashes its weights once, at its end, and not at every pause
    trainer.prepare(save=False, **options)

    def run():
        before = loader.step
        trainer.run()
        return (loader.step - before) * batch

    return run
