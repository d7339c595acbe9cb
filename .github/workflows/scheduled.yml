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
          - { name: rehearsal of the GPU suite, command: python scripts/install.py dev && scripts/gpu-suite --rehearse }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for PyTorch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: ${{ matrix.command }}
