name: Hosts

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  quickstart:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install OpenMP for XGBoost
        if: runner.os == 'macOS'
        run: brew install libomp
      - run: scripts/quickstart
      - run: scripts/test @tests/portable.txt

  survey:
    if: github.event_name != 'pull_request'
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/checkout@v5
        with:
          repository: ggml-org/llama.cpp
          ref: b9222
          path: build/llama.cpp
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install OpenMP for XGBoost
        if: runner.os == 'macOS'
        run: brew install libomp
      - name: Build llama.cpp for this CPU
        working-directory: build/llama.cpp
        run: |
          cmake -B build -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DGGML_NATIVE=ON -DGGML_METAL=OFF \
            -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
          cmake --build build --parallel 3 --target llama-bench llama-perplexity
      - run: pip install .
      - run: tmac survey Qwen/Qwen2.5-1.5B-Instruct-GGUF:Q4_K_M --llama-cpp build/llama.cpp --context 2048 -o out
      - name: Validate the results, and show their tables
        run: python examples/contributed_tables.py "$(dirname out/*/survey.json)" >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: survey-${{ matrix.os }}
          path: |
            out/report.html
            out/*/survey.json*
          if-no-files-found: error
