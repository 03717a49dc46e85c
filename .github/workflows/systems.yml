# This has never run: only actionlint has checked it. `.ci/run` is the full check, on Debian.
name: systems

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, windows-latest, macos-latest]
        python: ["3.11", "3.14"]
        include:
          - os: macos-15-intel
            python: "3.13"
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --prefer-binary ".[cluster,images,web]" pytest pytest-xdist
      - run: pytest -n auto -m "slow or not slow" tests/test_platforms.py tests/test_any_system.py
      - run: pytest -n auto tests/kernels/test_ops.py

  wheels:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - run: .ci/wheels
