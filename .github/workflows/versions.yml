name: versions
# Weekly, because a new release of a dependency can break a plain install with no commit of ours.
on:
  schedule:
    - cron: "17 4 * * 1"
  pull_request:
    paths: [settings.ini, Makefile]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        target: [test-newest, test-oldest]
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }}
