"""Reading data: a JPEG folder beside PyTorch, tables beside pandas, and growth with the data.

Every measurement is a process of its own, on files made here. It fails if a target is missed.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

JPEGS, SIZE, CROP, BATCH, EPOCHS = 4000, 128, 112, 64, 3
FIRST_EPOCH, LATER_EPOCHS, TABLE_TIME, TIME_GROWTH, MEMORY_GROWTH = 1.5, 10, 1.5, 13, 1.1


def write_jpegs(folder, count):
    """500 x 375, ImageNet's usual size, with detail at every scale, so about its 100 kB each."""
    rng = np.random.default_rng(0)
    for at in range(min(count, 200)):
        layers = (rng.integers(0, 256, (375 // n, 500 // n, 3), np.uint8) for n in (1, 2, 8, 64))
        grown = [np.asarray(Image.fromarray(x).resize((500, 375)), np.float32) for x in layers]
        pixels = np.average(grown, 0, [2, 2, 3, 4]).astype(np.uint8)
        Path(folder, str(at % 10)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"{folder}/{at % 10}/{at}.jpg", quality=92)
    for at in range(200, count):
        shutil.copy(f"{folder}/{at % 10}/{at % 200}.jpg", f"{folder}/{at % 10}/{at}.jpg")


def write_table(path, rows, kind):
    import pandas

    rng = np.random.default_rng(0)
    if kind == "pixels":
        table = pandas.DataFrame(
            rng.integers(0, 256, (rows, 784)) * (rng.random((rows, 784)) < 0.2)
        )
    else:
        table = pandas.DataFrame(rng.standard_normal((rows, 16)).round(4)).add_prefix("x")
        table["x0"] = table["x0"].where(rng.random(rows) > 0.05)
        for name in ("city", "plan", "source"):
            table[name] = rng.choice([f"{name} {letter}" for letter in "abcdefgh"], rows)
    table["label"] = rng.integers(0, 10, rows)
    table.to_csv(path, index=False)


def our_epochs(path, epochs, **options):
    """The seconds of each epoch of float32 batches, the first from the opening of the data."""
    from mokosh.engine import Countdown, NumpyDevice, Workflow
    from mokosh.loaders import FullBatchLoader, open_dataset

    device = NumpyDevice()  # this imports numba, and PyTorch's import is left out too
    start = time.perf_counter()
    loader = FullBatchLoader(open_dataset(path), BATCH, **options)
    loader.load()
    workflow, countdown = Workflow(), Countdown(-(-loader.size // BATCH))
    workflow.end.link_from(workflow.loop(loader.keep("x"), countdown, until=countdown.done))
    workflow.prepare(backend=device, save=False)
    for _ in range(epochs):
        workflow.run()
        yield time.perf_counter() - start
        start = time.perf_counter()


def our_images(folder, streaming, epochs=EPOCHS):
    from mokosh.loaders import Crop, Flip, Resize

    pipeline = [Resize(SIZE), Crop(CROP), Flip()]
    return list(our_epochs(folder, epochs, pipeline=pipeline, streaming=streaming))


def torch_images(folder, workers, draft):
    """What torchvision's ImageFolder, Resize, RandomCrop and RandomHorizontalFlip do, by Pillow.

    The workers pass bytes, which are normalised a batch at a time: that is the faster way.
    """
    import torch

    warnings.filterwarnings("ignore", "This DataLoader will create")

    class Folder(torch.utils.data.Dataset):
        files = sorted(Path(folder).glob("*/*.jpg"))

        def __len__(self):
            return len(self.files)

        def __getitem__(self, index):
            with Image.open(self.files[index]) as file:
                if draft:
                    file.draft("RGB", (SIZE, SIZE))
                image = file.convert("RGB").resize((SIZE, SIZE), Image.BILINEAR)
            left, top, flip = torch.randint(SIZE - CROP + 1, (3,)).tolist()
            image = image.crop((left, top, left + CROP, top + CROP))
            image = image.transpose(Image.FLIP_LEFT_RIGHT) if flip % 2 else image
            return torch.from_numpy(np.array(image)), int(self.files[index].parent.name)

    options = {"num_workers": workers, "persistent_workers": workers > 0}
    start, seconds = time.perf_counter(), []
    loader = torch.utils.data.DataLoader(Folder(), BATCH, shuffle=True, **options)
    for _ in range(2):
        for x, _ in loader:
            x.float().sub_(127).mul_(1 / 64)
        seconds.append(time.perf_counter() - start)
        start = time.perf_counter()
    return seconds


def read_table(path, reader):
    if reader == "pandas":
        import pandas

        read = pandas.read_csv
    else:
        from mokosh.loaders import open_dataset as read

        if reader == "python":
            sys.modules["pyarrow"] = None
    read("small.csv")  # for what either imports at its first use
    start = time.perf_counter()
    read(path)
    return time.perf_counter() - start


def stream(path):
    """Two epochs with little memory to be had: the seconds, and the peak in MB."""
    os.environ["MOKOSH_MEMORY"] = "5MB"
    seconds = our_images(path, None, 2) if Path(path).is_dir() else list(our_epochs(path, 2))
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return sum(seconds), int(status["VmHWM"].split()[0]) / 1000


def measure(function, *args):
    """In a new process, with compiled kernels at hand but no decoded image."""
    shutil.rmtree(Path(os.environ["MOKOSH_CACHE"], "samples-v1"), ignore_errors=True)
    job = json.dumps([function.__name__, *args])
    return json.loads(subprocess.check_output([sys.executable, __file__, "--job", job]))


def images(rounds):
    write_jpegs("jpegs", JPEGS)
    measure(our_images, "jpegs", True, 1)
    settings = sorted({0, os.cpu_count(), 2 * os.cpu_count()})
    workers = min(settings, key=lambda n: sum(measure(torch_images, "jpegs", n, False)))
    jobs = {
        f"PyTorch, {workers} workers": (torch_images, "jpegs", workers, False),
        "PyTorch, with Pillow's `draft` added": (torch_images, "jpegs", workers, True),
        "Mokosh, pinned": (our_images, "jpegs", False),
        "Mokosh, streaming": (our_images, "jpegs", True),
    }
    runs = [{name: measure(*job) for name, job in jobs.items()} for _ in range(rounds)]
    print("| images a second | first epoch | ratio | later epochs | ratio |\n|---|---|---|---|---|")
    peer, met = next(iter(jobs)), True
    for name in jobs:
        cells = []
        for epoch, target in ((0, FIRST_EPOCH), (-1, LATER_EPOCHS)):
            ratio = statistics.median(x[peer][epoch] / x[name][epoch] for x in runs)
            cells += [
                f"{JPEGS / statistics.median(x[name][epoch] for x in runs):,.0f}",
                f"{ratio:.1f}",
            ]
            met &= ratio >= target or not name.startswith("Mokosh")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return met


def tables(rounds):
    print("| seconds | pandas | Mokosh | ratio | without pyarrow |\n|---|---|---|---|---|")
    met = True
    for kind, rows in (("mixed", 500_000), ("pixels", 30_000)):
        write_table("table.csv", rows, kind)
        write_table("small.csv", rows // 40, kind)
        runs = [
            [measure(read_table, "table.csv", x) for x in ("pandas", "ours")]
            for _ in range(2 * rounds)
        ]
        theirs, ours = np.median(runs, 0)
        ratio, plain = (
            np.median([b / a for a, b in runs]),
            measure(read_table, "table.csv", "python"),
        )
        name = f"{rows:,} rows, {kind}, {os.path.getsize('table.csv') / 1e6:.0f} MB"
        print(f"| {name} | {theirs:.2f} | {ours:.2f} | {ratio:.2f} | {plain:.2f} |", flush=True)
        met &= ratio <= TABLE_TIME
    return met


def growth(rounds):
    print("| streamed | seconds | at ten times | peak MB | at ten times |\n|---|---|---|---|---|")
    met = True
    for name, count, write in (
        ("JPEGs", 1000, write_jpegs),
        ("rows of pixels", 10_000, lambda path, rows: write_table(path, rows, "pixels")),
        ("mixed rows", 100_000, lambda path, rows: write_table(path, rows, "mixed")),
    ):
        for factor in (1, 10):
            write(f"{name}-{factor}", count * factor)
        measure(stream, f"{name}-1")
        small, large = (measure(stream, f"{name}-{factor}") for factor in (1, 10))
        figures = f"{small[0]:.1f} | {large[0]:.1f} | {small[1]:.0f} | {large[1]:.0f}"
        print(f"| {count:,} {name} | {figures} |", flush=True)
        met &= large[0] <= TIME_GROWTH * small[0] and large[1] <= MEMORY_GROWTH * small[1]
    return met


def main():
    parts = {part.__name__: part for part in (images, tables, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        name, *values = json.loads(args.job)
        return print(json.dumps(globals()[name](*values)))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["MOKOSH_CACHE"] = f"{folder}/cache"
        missed = [name for name in args.parts if not parts[name](args.rounds)]
    return f"a target was missed: {', '.join(missed)}" if missed else None


if __name__ == "__main__":
    sys.exit(main())
