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
        run: python -m pip install -c constraints.txt ".[opencv,openvino,tensorrt,slim,s3,signing]"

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

      # Only this step sees the key, and it reaches no disk. Set the variable RELEASES, such as s3://bucket/releases.
      - name: Publish a signed release
        if: ${{ !cancelled() }}
        run: '[ -z "$RELEASES" ] || zoomake publish "$RELEASES" --sign <(printenv SIGNING_KEY)'
        env:
          RELEASES: ${{ vars.RELEASES }}
          SIGNING_KEY: ${{ secrets.SIGNING_KEY }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}

      - name: Trim the cache
        if: ${{ !cancelled() }}
        run: zoomake gc --max-age 14d --max-size 4GB

      - name: Save the cache and the index
        if: ${{ !cancelled() }}
        uses: actions/cache/save@v5
        with:
          path: .nightly
          key: nightly-${{ github.run_id }}-${{ github.run_attempt }}
