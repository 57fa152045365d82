name: kernelpro
description: Run pytest --kernelpro and keep its report, or publish the report of an earlier job.

inputs:
  mode:
    description: >-
      "test" runs pytest and uploads the report. "pr" and "comment" download that report and publish it; they install
      no PyTorch and run none of the project's code.
    default: test
  package:
    description: What pip installs pytest-kernelpro from, such as the URL of a wheel or of a git tag.
    required: true
  args:
    description: More arguments for pytest or for `kernelpro pr`, split at spaces and never read by a shell.
    default: ""
  root:
    description: pytest's root folder.
    default: .
  artifact:
    description: The name under which the report is uploaded and downloaded.
    default: kernelpro-report
  token:
    description: The token for "pr" and "comment".
    default: ""

runs:
  using: composite
  steps:
    - name: Install pytest-kernelpro
      shell: bash
      env:
        MODE: ${{ inputs.mode }}
        PACKAGE: ${{ inputs.package }}
      # -I keeps the checkout's own modules out of pip's path.
      run: |
        : "${PACKAGE:?give the input package: what pip installs pytest-kernelpro from}"
        case "$MODE" in
          test) python -I -m pip install "$PACKAGE" ;;
          pr | comment)
            python -I -m pip install gitpython pyyaml
            python -I -m pip install --no-deps "$PACKAGE"
            ;;
          *) echo "mode must be test, pr or comment" >&2; exit 4 ;;
        esac

    - name: Run the tests
      if: inputs.mode == 'test'
      shell: bash
      working-directory: ${{ inputs.root }}
      env:
        ARGS: ${{ inputs.args }}
      run: |
        read -ra words <<< "${ARGS//$'\n'/ }"
        python -m pytest --kernelpro --kernelpro-report="$RUNNER_TEMP/kernelpro-report" "${words[@]}"

    - name: Upload the report
      if: ${{ !cancelled() && inputs.mode == 'test' }}
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ runner.temp }}/kernelpro-report
        overwrite: true

    - name: Download the report
      if: inputs.mode != 'test'
      uses: actions/download-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ runner.temp }}/kernelpro-report

    - name: Publish
      if: inputs.mode != 'test'
      shell: bash
      working-directory: ${{ inputs.root }}
      env:
        MODE: ${{ inputs.mode }}
        ARGS: ${{ inputs.args }}
        GITHUB_TOKEN: ${{ inputs.token }}
      run: |
        read -ra words <<< "${ARGS//$'\n'/ }"
        if [ "$MODE" = comment ]; then words+=(--comment); fi
        kernelpro pr "$RUNNER_TEMP/kernelpro-report" "${words[@]}"
