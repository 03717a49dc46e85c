"""Maps the five top-level folders into the `mokosh` namespace; the rest is in pyproject.toml."""

from setuptools import find_packages, setup

PARTS = ["engine", "kernels", "loaders", "units", "launcher"]

setup(
    packages=[
        f"mokosh.{name}"
        for part in PARTS
        for name in [part, *(f"{part}.{sub}" for sub in find_packages(part))]
    ],
    package_dir={f"mokosh.{part}": part for part in PARTS},
)
