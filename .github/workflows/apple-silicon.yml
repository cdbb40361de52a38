name: Apple Silicon

on: [push, pull_request, workflow_dispatch]

permissions:
  contents: read

jobs:
  test:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make test kernels demo
      - run: .venv/bin/exaone-mlx doctor | tee -a "$GITHUB_STEP_SUMMARY"
        shell: bash
      # The runner has 7 GB, so the scale model has 12 layers and not 48.
      - run: .venv/bin/exaone-mlx bench --layers 12 --repeats 2 --max-tokens 96 | tee -a "$GITHUB_STEP_SUMMARY"
        shell: bash
