"""Installs tfkge into .venv, with the dependency versions of requirements/constraints.txt.

Any Python 3 can run this script, including one that TensorFlow has no build for: uv finds or
downloads the version in .python-version. A second run keeps the packages that .venv already has.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
CONSTRAINTS = "requirements/constraints.txt"
UV_BIN = ROOT / ".venv-uv" / ("Scripts" if os.name == "nt" else "bin")


def run_command(*command: object) -> None:
    """Runs `command` in the repository root, and exits with its status if it fails."""
    if status := subprocess.call([str(argument) for argument in command], cwd=ROOT):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", help="extras of pyproject.toml, such as test or gpu")
    extras = [f"--extra={extra}" for extra in parser.parse_args().extras]

    uv = UV_BIN / "uv"
    if not any(UV_BIN.glob("uv*")):
        run_command(sys.executable, "-m", "venv", "--clear", UV_BIN.parent)
        run_command(UV_BIN / "pip", "install", "--quiet", "--constraint", CONSTRAINTS, "uv")
    run_command(uv, "venv", "--quiet", "--allow-existing", ".venv")
    pins = [f"--constraints={CONSTRAINTS}", f"--build-constraints={CONSTRAINTS}"]
    # With --requirements, an unknown extra is an error. pip lets users add packages to .venv.
    packages = ["--editable=.", "--requirements=pyproject.toml", *extras, "pip"]
    # Unlike pip, uv compiles no bytecode by default. With PYTHONDONTWRITEBYTECODE set, as in many
    # containers, every process would then compile TensorFlow's sources again.
    options = ["--quiet", "--python=.venv", "--compile-bytecode"]
    run_command(uv, "pip", "install", *options, *pins, *packages)


if __name__ == "__main__":
    main()
