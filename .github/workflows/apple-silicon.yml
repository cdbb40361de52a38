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

  # Trained weights, in quantized bfloat16. This job has its own runner, as it fills about 9 GB of the 14 GB disk.
  granite:
    runs-on: macos-15
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make granite CONVERT_FLAGS=--no-calibration
      # First as a user runs it, with the kernels that win their trial. Then with every kernel on.
      - run: |
          .venv/bin/exaone-mlx generate --model build/granite --temp 0 --max-tokens 64 \
            --system-prompt "Answer in one sentence." --prompt "What is the capital city of South Korea?" |
            tee answer.txt
          cat answer.txt >> "$GITHUB_STEP_SUMMARY"
          grep --quiet Seoul answer.txt
      - run: make kernels MODEL=build/granite
