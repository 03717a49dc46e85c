"""What a careful PyTorch user would write for examples/fashion.py and examples/fashion_conv.py.

torch_script.py mlp|conv FOLDER EPOCHS OUT. The images stay in memory as bytes, with no DataLoader;
the solver is fused, and channels are last. It runs eagerly.
"""

import gzip
import math
import sys

import numpy as np
import torch
from torch import nn


def read(folder, split):
    with gzip.open(f"{folder}/{split}-images-idx3-ubyte.gz") as file:
        x = np.empty((int.from_bytes(file.read(16)[4:8]), 28, 28, 1), np.uint8)
        for part in np.array_split(x, 50):
            file.readinto(part)
    with gzip.open(f"{folder}/{split}-labels-idx1-ubyte.gz") as file:
        y = np.frombuffer(file.read(), np.uint8, offset=8).astype(np.int64)
    return torch.from_numpy(x).permute(0, 3, 1, 2), torch.from_numpy(y)


def mlp():
    net = nn.Sequential(nn.Flatten(), nn.Linear(784, 100), nn.Tanh(), nn.Linear(100, 10))
    return net, torch.optim.SGD(net.parameters(), 0.01, 0.9, fused=True), 60, 0, 0


def conv():
    layers = []
    for channels, filters in ((1, 32), (32, 64)):
        layers += [nn.Conv2d(channels, filters, 3, padding=1, bias=False), nn.MaxPool2d(2)]
        layers += [nn.BatchNorm2d(filters), nn.ReLU(True)]
    layers += [nn.Flatten(), nn.Linear(3136, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU(True)]
    net = nn.Sequential(*layers, nn.Linear(256, 10)).to(memory_format=torch.channels_last)
    return (
        net,
        torch.optim.AdamW(net.parameters(), 0.003, weight_decay=0.1, fused=True),
        128,
        0.5,
        0.1,
    )


def main(kind, folder, epochs, out):
    torch.manual_seed(0)
    (x, y), test, epochs = read(folder, "train"), read(folder, "t10k"), int(epochs)
    net, solver, batch, warm_epochs, smoothing = {"mlp": mlp, "conv": conv}[kind]()
    valid, train = torch.randperm(len(x)).split([6000, 54000])
    some = x[train[:2000]].float()
    mean, scale = some.mean().item(), 1 / some.std().item()
    steps = math.ceil(len(train) / batch)
    warm, best, step = warm_epochs * steps, 0, 0

    def forward(images, indices):
        return net(images[indices].float().sub_(mean).mul_(scale))

    @torch.inference_mode()
    def accuracy(images, labels, indices):
        net.eval()
        hits = sum((forward(images, i).argmax(1) == labels[i]).sum() for i in indices.split(128))
        return hits.item() / len(indices)

    for epoch in range(epochs):
        net.train()
        for i in train[torch.randperm(len(train))].split(batch):
            fall = (1 + math.cos(math.pi * (step - warm) / (epochs * steps - warm))) / 2
            factor, step = (step + 1) / warm if step < warm else fall, step + 1
            solver.param_groups[0]["lr"] = solver.defaults["lr"] * factor
            solver.zero_grad()
            nn.functional.cross_entropy(forward(x, i), y[i], label_smoothing=smoothing).backward()
            solver.step()
        print(f"epoch {epoch + 1}: {(score := accuracy(x, y, valid)):.2%}", flush=True)
        if score > best:
            best = score
            torch.save(net.state_dict(), out)
    net.load_state_dict(torch.load(out))
    print(f"test accuracy {accuracy(*test, torch.arange(len(test[1]))):.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
