# Builds the zoo on an empty runner, and tells in the job summary what changed. See docs/nightly.md.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly

env:
  ZOOMAKE_CACHE: .nightly/cache

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt

      - name: Install zoomake
        id: install
        run: python -m pip install -c constraints.txt ".[opencv,openvino,tensorrt,slim]"

      - name: Restore the cache and the last index
        uses: actions/cache/restore@v5
        with:
          path: .nightly
          key: nightly-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: nightly-

      # A broken model fails this step, and so the job. The steps after it run all the same.
      # It has a time limit of its own, since the job's would cancel them, and so lose the night's cache.
      - name: Build
        timeout-minutes: 90
        run: exec doit --continue
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}

      - name: Write the changes to the job summary
        if: ${{ !cancelled() }}
        run: |
          mkdir -p .nightly/cache
          zoomake changes --missing-ok .nightly/index.json >>"$GITHUB_STEP_SUMMARY"
          cp dist/index.json .nightly/index.json

      - name: Upload dist
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: dist
          path: dist
          retention-days: 14
          overwrite: true

      - name: Trim the cache
        if: ${{ !cancelled() }}
        run: zoomake gc --max-age 14d --max-size 4GB

      - name: Save the cache and the index
        if: ${{ !cancelled() }}
        uses: actions/cache/save@v5
        with:
          path: .nightly
          key: nightly-${{ github.run_id }}-${{ github.run_attempt }}
