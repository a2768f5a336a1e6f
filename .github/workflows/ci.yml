name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: .ci/run

  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: ./dev package wheel
      - run: WHEEL=$(echo build/packages/*.whl) ./dev deploy-check wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: build/packages/*.whl
          if-no-files-found: error
