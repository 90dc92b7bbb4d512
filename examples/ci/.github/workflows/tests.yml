# Set the repository variable POLYMP_SOURCE (see tox.ini), with a tag or a commit in it.
name: Tests
on: [push, pull_request]

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      POLYMP_SOURCE: ${{ vars.POLYMP_SOURCE }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        id: python
        with:
          python-version: "3.10" # the only one that OneFlow has a wheel for
      # Installing three frameworks takes far longer than the tests.
      - uses: actions/cache@v4
        with:
          path: .tox
          key: tox-${{ steps.python.outputs.python-version }}-${{ hashFiles('tox.ini') }}-${{ vars.POLYMP_SOURCE }}
      - run: pip install tox && tox
