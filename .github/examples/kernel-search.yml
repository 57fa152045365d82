# Copy to .github/workflows/, and copy .github/actions/kernelpro/ with it.
# Searches each night on a GPU, and opens a pull request for each verified patch.
name: Kernel search

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions: {}

concurrency:
  group: kernel-search

env:
  # Change this to where your copy of pytest-kernelpro is: a wheel's path or URL, or git+URL@TAG.
  KERNELPRO_PACKAGE: ./vendor/pytest-kernelpro

jobs:
  # Runs candidate code, so its token can write nothing.
  search:
    runs-on: [self-hosted, linux, x64] # add your GPU runner's label
    timeout-minutes: 240
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the project
        run: python -m pip install --editable . nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm nvidia-ml-py
      - name: Keep the journal, so that an unchanged kernel is not searched and paid for again
        uses: actions/cache@v4
        with:
          path: ${{ runner.temp }}/kernelpro-report/journal
          key: kernelpro-journal-${{ github.run_id }}
          restore-keys: kernelpro-journal-
      - uses: ./.github/actions/kernelpro
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }} # optional: without it no model is asked
        with:
          package: ${{ env.KERNELPRO_PACKAGE }}
          args: --kernelpro-budget=600

  # Holds the token, and runs no candidate. One failed test does not hold back the other kernels' patches.
  pull-requests:
    needs: search
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: ./.github/actions/kernelpro
        with:
          mode: pr
          package: ${{ env.KERNELPRO_PACKAGE }}
          # Checks do not start by themselves on a pull request opened with this token. With a GitHub App's they do.
          token: ${{ github.token }}
