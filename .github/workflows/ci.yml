name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    # The image has g++ with OpenMP and the sanitizers, and CMake. It has no nvcc, so the CUDA kernels are built for the
    # emulator alone, and the tests that need nvcc are skipped.
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      # PyTorch's CUDA libraries take several GB, and the runner's disk has little room for a second copy.
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install, build, lint and test
        run: .ci/run
      - name: Show the set-up log
        if: failure()
        run: tail -n 200 .venv/setup.log
