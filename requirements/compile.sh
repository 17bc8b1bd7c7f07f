#!/usr/bin/env bash
# Regenerates the version pins in this directory. Run `python3 install.py` first, for uv.
# Existing pins are kept where they still satisfy the inputs; pass --upgrade for the latest releases.
# uv.lock is not used, because it records the download address of every file.
set -euo pipefail
cd "$(dirname "$0")/.."

compile() {
  .venv-uv/bin/uv pip compile --quiet --no-annotate \
    --custom-compile-command="bash requirements/compile.sh  # add --upgrade for the latest releases" "$@"
}

# For Linux, macOS and Windows, on Python 3.13 and 3.14. h5py is left to TensorFlow, whose wheels
# for these two Python versions each require a different minor release of it.
compile pyproject.toml --all-extras --group=install --universal --python-version=3.13 \
  --no-emit-package=h5py --output-file=requirements/constraints.txt "$@"

PYENV_VERSION=3.13 compile pyproject.toml requirements/colab.in --extra=plot \
  --python-platform=x86_64-manylinux_2_28 --python-version=3.13 \
  --output-file=requirements/colab.txt "$@"
