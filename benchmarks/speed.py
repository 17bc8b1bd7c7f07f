"""Times tfkge and its peers, and rewrites the tables of docs/performance.md.

python benchmarks/speed.py --peer_python=../peers/bin/python --large_graph=FILE
python benchmarks/speed.py --parts=scale

Run it on an idle Linux machine. It uses the devices that `--strategy=mirrored` finds.
"""

import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import speed_commands
import speed_peers
import speed_training
from timing import Context, Options

from tfkge import UserError, cli

PARTS = speed_commands.PARTS | speed_peers.PARTS | speed_training.PARTS


def main(argv: Sequence[str]) -> None:
    options, failed_parts = Options.take(cli.parse(argv, __doc__, Options)), []
    peer_parts = [part for part in options.parts if part in speed_peers.PARTS]
    if peer_parts and not options.peer_python:
        raise UserError(f"--parts={','.join(peer_parts)} requires --peer_python.")
    with tempfile.TemporaryDirectory() as temp_directory:
        context = Context(options, Path(temp_directory))
        for part in options.parts:
            start = time.monotonic()
            try:
                PARTS[part](context)
            except Exception:  # the remaining parts still run
                traceback.print_exc()
                failed_parts.append(part)
            print(f"{part} took {time.monotonic() - start:.0f} s.", file=sys.stderr)
    if failed_parts:
        raise UserError(f"Some parts failed. Rerun them with --parts={','.join(failed_parts)}.")


if __name__ == "__main__":
    cli.run(main)
