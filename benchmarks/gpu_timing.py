"""Times the programs of gpu_programs.py beside eager PyTorch and PyKEEN, and prints a table.

python benchmarks/gpu_timing.py PROGRAM_DIRECTORY

It needs JAX, PyTorch and PyKEEN, but neither tfkge nor TensorFlow. Without a GPU it uses the CPU.
"""

import json
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the GPU

import jax
import jax.extend
import numpy as np
from gpu_peers import measure_pykeen_rate, measure_pytorch_rate
from jaxlib import xla_client

_HEADER = ["Work", "Batch", "Step, µs", "Epoch, s", "Queries/s", "Sampler", "PyTorch", "PyKEEN"]
_HEADER += ["Ratio", "Error"]


def compile_program(text: str):
    backend = jax.extend.backend.get_backend()
    return backend.compile_and_load(text, backend.devices()[:1], xla_client.CompileOptions())


def time_chunk(executable, arrays, case: dict) -> tuple[float, float]:
    """Returns a chunk's median seconds, and the relative error of its first update to the CPU's."""
    inputs = [arrays[f"arr_{index}"] for index in range(len(arrays) - 1)]
    entity_index = next(index for index, x in enumerate(inputs) if not x.size)
    initial = np.random.default_rng(0).normal(0, 0.1, (case["sizes"][0], case["dim"]))
    inputs[entity_index] = initial.astype(np.float32)
    seconds, error = [], None
    for _ in range(9):
        start = time.perf_counter()
        outputs = jax.block_until_ready(executable.execute(jax.device_put(inputs)))
        seconds.append(time.perf_counter() - start)
        inputs[1 - len(outputs) :] = outputs[1:]  # the variables stay on the device
        if error is None:
            expected = arrays["expected"]
            difference = np.array(inputs[entity_index][: len(expected)]) - expected
            error = np.linalg.norm(difference) / np.linalg.norm(expected - initial[: len(expected)])
    return statistics.median(seconds[2:]), error


def measure_row(directory: Path, case: dict, executable) -> list[str]:
    seconds, error = time_chunk(executable, np.load(directory / f"{case['file']}.npz"), case)
    epoch_seconds = seconds * case["chunks_per_epoch"]
    rate, peer_rates = case["queries_per_epoch"] / epoch_seconds, [0, 0]
    if case["model"] == "complex":
        triples = np.load(directory / f"{case['dataset']}.npz")["train"]
        peer_rates[0] = measure_pytorch_rate(triples, case)
        if case["negative_mode"] == "independent":  # PyKEEN has no shared negatives
            peer_rates[1] = measure_pykeen_rate(triples, case)
    return [
        "{model}, {negatives} {negative_mode}, {title}".format(**case),
        f"{case['batch_size']:,}",
        f"{seconds / case['steps'] * 1e6:.0f}",
        f"{epoch_seconds:.3f}",
        *(f"{x / 1e6:.3g}M" if x else "" for x in [rate, case["sampler_rate"], *peer_rates]),
        f"**{rate / max(peer_rates):.1f}x**" if any(peer_rates) else "",
        f"{error:.0e}",
    ]


def main(directory: Path) -> None:
    jax.config.update("jax_enable_x64", True)
    cases = json.loads((directory / "cases.json").read_text())
    texts = [(directory / f"{case['file']}.mlir").read_text() for case in cases]
    with ThreadPoolExecutor() as pool:
        executables = list(pool.map(compile_program, texts))
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    for row in _HEADER, ["---"] * len(_HEADER):
        print("|", " | ".join(row), "|")
    for arguments in zip(cases, executables, strict=True):
        print("|", " | ".join(measure_row(directory, *arguments)), "|", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
