"""Works out, from the keys of a list of layers and losses, what feeds what."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from mokosh.engine import InputError, WorkflowError
from mokosh.loaders import Dataset, FullBatchLoader

from .layers import Layer
from .losses import Loss, use_of
from .uses import Key, Use

T = TypeVar("T")

FOR_PYTORCH_PARTS = {
    "FullBatchLoader": " Give it to one: FullBatchLoader(data).",
    "Layer": " Convert the whole module: [from_torch(module)].",
    "Loss": " Convert it: loss=from_torch(loss).",
    "Solver": " Use its twin in mokosh.units, as solver=AdamW(lr).",
}

Source = int | str
"""The output of the step with this number, or the batch's array with this key."""


class Step(NamedTuple):
    """A layer or a loss in its place.

    Attributes:
        keys: Those written before it, each with the number of the step that wrote it last.
        repeat: How many earlier steps have the same layer.
    """

    use: Use
    sources: list[Source]
    keys: Mapping[str, int]
    repeat: int


class Wiring:
    """A network in one mode. A key stands for whatever last wrote it, as a variable does.

    Attributes:
        keys: "output", unless a layer writes it, is the last layer that also runs in training.
        last: The last layer of all.
    """

    def __init__(self, uses: Iterable[Use], mode: str) -> None:
        self.steps: list[Step] = []
        self.keys: dict[str, int] = {}
        self.last: Source = "x"
        writers: dict[str, list[int]] = {}
        repeats, claimed = Counter[Any](), False
        for number, use in enumerate(use for use in uses if mode in use.modes):
            sources, before = [*map(self.find, use.inputs)], _KeysBefore(writers, number)
            self.steps.append(Step(use, sources, before, repeats[use.node]))
            repeats[use.node] += 1
            if isinstance(use.node, Loss):
                written = [use.node.name]
            else:
                self.last, claimed = number, claimed or use.output == "output"
                written = ["output"] if "train" in use.modes and not claimed else []
                if use.output is not None:
                    written.append(use.output)
            for key in written:
                self.keys[key] = number
                writers.setdefault(key, []).append(number)

    def find(self, key: Key) -> Source:
        return self.keys.get(key, key) if isinstance(key, str) else self.last

    def needs(self, source: Source) -> set[Source]:
        """`source`, and all that it is computed from."""
        found = {source}
        for number in reversed(range(len(self.steps))):
            if number in found:
                found.update(self.steps[number].sources)
        return found


class _KeysBefore(Mapping[str, int]):
    """The keys as they stood before one step. A copy for each step would grow as their square."""

    def __init__(self, writers: Mapping[str, Sequence[int]], number: int) -> None:
        self._writers, self._number = writers, number

    def __getitem__(self, key: str) -> int:
        if not (earlier := bisect_left(self._writers[key], self._number)):
            raise KeyError(key)
        return self._writers[key][earlier - 1]

    def __iter__(self) -> Iterator[str]:
        return (key for key, numbers in self._writers.items() if numbers[0] < self._number)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def apply_network(
    sources: Iterable[Sequence[Source]],
    batch: Callable[[str], T],
    apply: Callable[[int, list[T]], T],
) -> list[T]:
    """Go through a network's steps in order, and return what each gives.

    A model does so with Arrays, and a Trainer with the attributes of units that will hold them.

    Args:
        sources: For each step, where its inputs come from.
        batch: Gives the batch's value under a key.
        apply: Gives a step's output, from its number and its inputs.
    """
    outputs: list[T] = []
    for number, own in enumerate(sources):
        outputs.append(apply(number, [batch(x) if isinstance(x, str) else outputs[x] for x in own]))
    return outputs


def as_use(item: Any) -> Use:
    if isinstance(item, Use):
        return item
    return use_of(item) if isinstance(item, Loss) else Use(require(item, Layer))


def require(part: Any, kind: type) -> Any:
    if not isinstance(part, kind):
        if any(x.__module__.startswith("torch.") for x in type(part).__mro__):
            shown, hint = type(part).__name__, FOR_PYTORCH_PARTS.get(kind.__name__, "")
            raise InputError(f"this needs a {kind.__name__}, not PyTorch's {shown}.{hint}")
        if isinstance(part, Dataset) and kind is FullBatchLoader:
            hint = FOR_PYTORCH_PARTS["FullBatchLoader"]
            raise InputError(f"this needs a FullBatchLoader, not a data set.{hint}")
        hint = f" Call it: {part.__name__}()." if isinstance(part, type) else ""
        raise InputError(f"this needs a {kind.__name__}, not {part!r}.{hint}")
    return part


def layers_in(items: Iterable[Any]) -> list[Layer]:
    """Each once, in order."""
    nodes = dict.fromkeys(as_use(item).node for item in items)
    return [node for node in nodes if isinstance(node, Layer)]


def missing(reader: str, key: str, where: str, hint: str) -> WorkflowError:
    """The error for a key that has no source. `where` names the mode and epoch, or is empty."""
    place = f" {where}" if where else ""
    return WorkflowError(f'{reader} wants "{key}", which nothing produces{place}. {hint}')
