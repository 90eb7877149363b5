# This workflow has not run yet. The real CT data is not in the repository, so the tests that need it skip here.
name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: bash .ci/run

  desktop-slicer:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: Download Slicer
        run: |
          sudo apt-get update
          sudo apt-get install -y xvfb libglu1-mesa libpulse-mainloop-glib0 libnss3 libasound2t64 qt5dxcb-plugin libsm6
          mkdir "$RUNNER_TEMP/slicer"
          curl -fsSL "https://download.slicer.org/download?os=linux&stability=release" |
            tar -xz --strip-components=1 -C "$RUNNER_TEMP/slicer"
      - name: Install what Slicer lacks
        run: |
          python="$RUNNER_TEMP/slicer/bin/PythonSlicer"
          "$python" -m pip list --format=freeze | grep -iE '^(chardet|highdicom|numpy|pillow|pydicom|scipy|simpleitk)==' \
            > "$RUNNER_TEMP/bundled.txt"
          "$python" -m pip install torch --index-url https://download.pytorch.org/whl/cpu
          "$python" -m pip install --constraint "$RUNNER_TEMP/bundled.txt" .
          # The modules must use the checkout, as they do for a user.
          "$python" -m pip uninstall -y lungcad
      - name: Run both modules' workflows
        run: xvfb-run -a -s "-screen 0 1600x1000x24" python3 run.py test-slicer "$RUNNER_TEMP/slicer"
