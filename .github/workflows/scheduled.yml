name: scheduled

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  run:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: slow tests, command: scripts/test -m slow }
          - { name: newest torch, command: scripts/test --newest-torch }
          - { name: operators on the CPU, command: scripts/operators }
          - { name: operators as traced for a TPU, command: scripts/operators --device tpu }
          - { name: operators as traced for a GPU, command: scripts/operators --device gpu }
          - { name: model zoo, command: scripts/zoo }
          - { name: replay cases, command: scripts/replay-cases }
          - { name: operators on the native back end, command: python scripts/install.py dev && .venv/bin/python -m tests.native.operators }
          - { name: model zoo on the native back end, command: scripts/zoo --backend native }
          - { name: replay cases on the native back end, command: scripts/replay-cases --backend native }
          - { name: replay cases on the stand-in for CUDA graphs, command: scripts/replay-cases --backend graphs }
          - { name: tests on Python 3.13, python: "3.13", command: scripts/test }
          - { name: replay cases on Python 3.13, python: "3.13", command: scripts/replay-cases }
          - name: Python 3.14, with no torch_xla
            python: "3.14"
            command: >-
              pip install . pytest &&
              python -m ddpx.train trainer.max_epochs=1 &&
              python -m tests.replay --backend native
          - { name: rehearsal of the GPU suite, command: python scripts/install.py dev && scripts/gpu-suite --rehearse }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python || '3.12' }}
      - name: Make room for PyTorch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: ${{ matrix.command }}
