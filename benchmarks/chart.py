"""Draws docs/speed.svg from the first table of docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
NAMES = {"mlp": "Small MLP", "wide": "Wide MLP", "lenet": "LeNet", "vgg": "Small VGG"}
LEFT, LONGEST, ROW = 100, 440, 34


def chart():
    page = (DOCS / "performance.md").read_text("utf-8")
    ratios = {
        label: float(re.search(rf"^\| `{net}` .* \| ([\d.]+) \(", page, re.MULTILINE)[1])
        for net, label in NAMES.items()
    }
    unit, bottom = LONGEST / max(ratios.values()), 14 + ROW * len(ratios)
    parts = [f'<rect width="620" height="{bottom + 30}" rx="8" fill="#fff"/>']
    for row, (label, ratio) in enumerate(ratios.items()):
        top, length = 14 + ROW * row, ratio * unit
        parts += [
            f'<text x="{LEFT - 10}" y="{top + 17}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length:.0f}" height="24" rx="3" fill="#6d9eeb"/>',
            f'<text x="{LEFT + length + 8:.0f}" y="{top + 17}">{ratio:.2f}&#215;</text>',
        ]
    level, peers = round(LEFT + unit), "the fastest of PyTorch and JAX"
    parts += [
        f'<path d="M{level} 8V{bottom}" stroke="#222" stroke-dasharray="4 3"/>',
        f'<text x="{level}" y="{bottom + 17}" text-anchor="middle">{peers}</text>',
    ]
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="620" height="{bottom + 30}"'
    return "\n".join([f'{head} font-family="sans-serif" font-size="14">', *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart(), "utf-8")
