name: ortperf
description: Runs the pytest-ortperf gate, and keeps one comment on the pull request up to date.
inputs:
  arguments:
    description: pytest's arguments, quoted as in a shell.
    default: -m ortperf
  working-directory:
    description: The project's root.
    default: .
  name:
    description: Names the comment and the artifact. Give each job of a matrix its own.
    default: ortperf
  propose-baselines:
    description: With "true", it opens a pull request for the cases that got faster, or lack a baseline or times.
    default: "false"
  token:
    description: Writes the comment, and opens that pull request.
    default: ${{ github.token }}
runs:
  using: composite
  steps:
    - uses: actions/cache/restore@v5
      id: restored
      with:
        path: ${{ runner.temp }}/ortperf-cache # old models and runtimes
        key: ortperf-${{ inputs.name }}-${{ runner.os }}
        restore-keys: ortperf-${{ inputs.name }}-${{ runner.os }}-
    - name: Run the gate
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ARGUMENTS: ${{ inputs.arguments }}
        ORTPERF_CACHE: ${{ runner.temp }}/ortperf-cache
      run: |
        if ! command -v ortperf >/dev/null; then
          echo "::error::pytest-ortperf isn't installed. Add it to the project's requirements."
          exit 1
        fi
        eval "set -- $ARGUMENTS"
        # The next step shows the report, as a comment or else as the job summary.
        GITHUB_STEP_SUMMARY='' pytest "$@" --ort-json=ortperf-report.json --ort-html=ortperf-report.html
    - name: Show the report
      if: ${{ always() }} # even when cancelled, or an earlier commit's comment would stay
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GITHUB_TOKEN: ${{ inputs.token }}
        NAME: ${{ inputs.name }}
      run: ortperf comment ortperf-report.json --name="$NAME"
    - uses: actions/upload-artifact@v7
      if: ${{ !cancelled() }}
      with:
        name: ${{ inputs.name }}
        path: "**/ortperf-report.*"
        if-no-files-found: ignore
    - name: Propose new baselines
      if: ${{ !cancelled() && inputs.propose-baselines == 'true' }}
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GITHUB_TOKEN: ${{ inputs.token }}
        ORTPERF_CACHE: ${{ runner.temp }}/ortperf-cache
      run: ortperf baselines propose ortperf-report.json
    # GitHub never replaces a cache, so its key says what it holds. A job that failed has fetched the most.
    - name: Name the cache
      id: cache
      if: ${{ !cancelled() }}
      shell: bash
      env:
        ORTPERF_CACHE: ${{ runner.temp }}/ortperf-cache
        PREFIX: ortperf-${{ inputs.name }}-${{ runner.os }}
      run: |
        mkdir -p "$ORTPERF_CACHE"
        echo "key=$PREFIX-$(find "$ORTPERF_CACHE" -maxdepth 2 | sort | git hash-object --stdin)" >> "$GITHUB_OUTPUT"
    - uses: actions/cache/save@v5
      if: ${{ !cancelled() && steps.cache.outputs.key != steps.restored.outputs.cache-matched-key }}
      with:
        path: ${{ runner.temp }}/ortperf-cache
        key: ${{ steps.cache.outputs.key }}
