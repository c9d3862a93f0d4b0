# The tests and benchmarks on a real KVM. This workflow has not run yet.
name: hardware

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  kvm:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # the compatibility tests build the last release
      - uses: actions/setup-go@v6
        with:
          go-version-file: go.mod
      - name: Open KVM and user namespaces to the runner's user
        run: |
          sudo chmod 666 /dev/kvm
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Build
        id: build
        run: make deps build bundle
      - name: Report on the host, and fail unless its own KVM runs Linux
        run: |
          build/bin/kosa8 doctor --report build/doctor.json
          build/bin/kosa8 daemon stop
      - run: make test
      - name: make bench
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        shell: bash
        run: make bench | tee build/bench.txt
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: evidence
          path: |
            build/doctor.json
            build/bench*
            build/test-vm-*.log
