# Copy this into .github/workflows, and set the repository variable POLYMP_SOURCE (see tox.ini).
name: Backends agree
on: [push, pull_request]

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10" # the only one that OneFlow has a wheel for
      - run: pip install tox && tox
        env:
          POLYMP_SOURCE: ${{ vars.POLYMP_SOURCE }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: comparison
          path: compare.*
