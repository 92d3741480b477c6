name: ortperf
on:
  pull_request:
  merge_group:
  push:
    branches: ["@BRANCH@"]
  schedule:
    - cron: "17 3 * * 1"
concurrency:
  group: ortperf-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true
jobs:
  # Make this job a required check.
  gate:
    if: github.event_name == 'pull_request' || github.event_name == 'merge_group'
    permissions:
      contents: read
      pull-requests: write
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # old models and code come from history
          lfs: true
          submodules: recursive
      - uses: actions/setup-python@v6
        with:
          python-version: "@PYTHON@"
      @CONDA@
      - name: Install
        working-directory: "@FOLDER@"
        run: |
          @INSTALL@
          dirname "$(command -v python)" >> "$GITHUB_PATH"
      - uses: ./.github/actions/ortperf
        with:
          working-directory: "@FOLDER@"
          arguments: "@ARGUMENTS@ --ort-changed"

  # After each merge and once a week, this fails if small slowdowns have added up since the baseline.
  drift:
    if: github.event_name == 'push' || github.event_name == 'schedule'
    permissions:
      contents: write
      pull-requests: write
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # old models and code come from history
          lfs: true
          submodules: recursive
      - uses: actions/setup-python@v6
        with:
          python-version: "@PYTHON@"
      @CONDA@
      - name: Install
        working-directory: "@FOLDER@"
        run: |
          @INSTALL@
          dirname "$(command -v python)" >> "$GITHUB_PATH"
      - uses: ./.github/actions/ortperf
        with:
          working-directory: "@FOLDER@"
          arguments: "@ARGUMENTS@ --ort-drift=10%"
          propose-baselines: "true"
          # Without this secret, the checks of that pull request wait until someone approves them.
          token: ${{ secrets.ORTPERF_TOKEN || github.token }}
