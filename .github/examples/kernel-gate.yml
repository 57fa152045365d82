# Copy to .github/workflows/, and copy .github/actions/kernelpro/ with it.
# Gates the machine code of every pull request, forks included, with no GPU and no secret.
name: Kernel gate

on:
  pull_request:

permissions: {}

concurrency:
  group: kernel-gate-${{ github.ref }}
  cancel-in-progress: true

env:
  # Change this to where your copy of pytest-kernelpro is: a wheel's path or URL, or git+URL@TAG.
  KERNELPRO_PACKAGE: ./vendor/pytest-kernelpro

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the project # pin triton to the release that recorded the baseline
        run: python -m pip install --editable . triton nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm
      - uses: ./.github/actions/kernelpro
        with:
          package: ${{ env.KERNELPRO_PACKAGE }}
          args: --kernelpro-target=sm_90 --kernelpro-strict

  # A fork's token cannot comment. Its author sees the gate's annotations and step summary.
  comment:
    needs: gate
    if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: read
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
          mode: comment
          package: ${{ env.KERNELPRO_PACKAGE }}
          token: ${{ github.token }}
