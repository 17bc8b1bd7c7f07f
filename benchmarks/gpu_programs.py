"""Writes the training programs that a GPU runs as StableHLO, for gpu_timing.py. It needs no GPU.

python benchmarks/gpu_programs.py OUTPUT_DIRECTORY [--trial]
"""

import argparse
import json
import time
from pathlib import Path
from unittest import mock

import numpy as np
from common import GRAPH_TITLES
from timing import UNREGULARIZED

import tfkge
from tfkge.backend import compiled, tf
from tfkge.losses import make_loss
from tfkge.models.link_model import LinkModel
from tfkge.models.objective import Objective
from tfkge.optimizers import Adagrad
from tfkge.training import defaults
from tfkge.training.config import TrainingConfig
from tfkge.training.distribute.mirrored import run_chunk
from tfkge.training.distribute.runner import ReplicaState, StepSpec
from tfkge.training.sampling.sampler import Sampler

_COMPLEX = UNREGULARIZED | {"model": "complex", "negatives": 500}
_FIGURE_1 = UNREGULARIZED | {"negatives": 500, "negative_mode": "independent", "loss": "bce"}
CASES = [
    ("fb15k237", _COMPLEX | {"negative_mode": "independent"}),
    ("fb15k237", _COMPLEX),
    ("fb15k237", _COMPLEX | {"batch_size": 4000}),
    ("wn18rr", {}),
    ("fb15k237", {}),
    *(("wn18rr", _FIGURE_1 | {"model": name}) for name in ("rote", "roth", "rotl", "rot2l")),
]


def write_program(path: Path, graph: tfkge.Graph, settings: dict) -> dict:
    """Writes one chunk's program, its inputs and the CPU's result, and returns its description."""
    with mock.patch.object(defaults, "has_gpu", return_value=True):
        config = defaults.resolve_config(TrainingConfig(**settings), graph, in_cluster=False)
    sizes = len(graph.entities), len(graph.relations)
    model = LinkModel(config.model, *sizes, config.dim, config.bias, config.options(), 0.1)
    # gpu_timing.py draws the same table, which keeps the files small.
    model.entities.assign(np.random.default_rng(0).normal(0, 0.1, (sizes[0], config.dim)))
    spec = StepSpec(
        Objective.create(model, make_loss(config.as_dict()), config.as_dict()),
        Adagrad,
        tf.constant(config.bias_rate, tf.float32),
        tf.constant(config.damping / config.batch_size**2, tf.float32),
    )
    shards = ReplicaState.create(model.tables, Adagrad).shards
    state = ReplicaState.from_variables({name: x for name, (x,) in shards.items()})

    sampler = Sampler(graph.train, *sizes, config)
    chunks = iter(sampler.make_chunks())
    chunk, start = next(chunks), time.process_time()
    for _ in range(10 * sampler.chunks_per_epoch):
        next(chunks)
    sampler_rate = 10 * sampler.queries_per_epoch / (time.process_time() - start)

    arguments = spec, chunk, tf.fill([sampler.steps_per_chunk], config.learning_rate)
    function = compiled(lambda spec, *inputs: run_chunk.__wrapped__(spec, state, *inputs, True))
    program = function.experimental_get_compiler_ir(*arguments)(stage="stablehlo")
    path.with_suffix(".mlir").write_text(program)
    # The program's parameters are the tensor arguments and then the variables, unless empty.
    concrete, entities = function.get_concrete_function(*arguments), model.entities.shards[0]
    variables = {x.handle.ref(): x for x in concrete.variables}
    tensors = [x for x in tf.nest.flatten(arguments) if tf.is_tensor(x)]
    tensors += [variables[handle.ref()] for handle in concrete.captured_inputs]
    inputs = [np.empty(0) if x is entities else x.numpy() for x in tensors if 0 not in x.shape]
    function(*arguments)
    np.savez_compressed(path.with_suffix(".npz"), *inputs, expected=entities[:500])
    names = ("model", "dim", "batch_size", "negatives", "negative_mode")
    return {name: getattr(config, name) for name in names} | {
        "file": path.name,
        "sizes": sizes,
        "steps": sampler.steps_per_chunk,
        "chunks_per_epoch": sampler.chunks_per_epoch,
        "queries_per_epoch": sampler.queries_per_epoch,
        "sampler_rate": sampler_rate,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--trial", action="store_true", help="smoke test: one small case, on geo")
    options, cases = parser.parse_args(), []
    (directory := options.output_directory).mkdir(parents=True, exist_ok=True)
    selected = [("geo", CASES[0][1] | {"negatives": 8})] if options.trial else CASES
    graphs = {name: tfkge.load_graph(name) for name in dict(selected)}
    for name, graph in graphs.items():
        np.savez_compressed(directory / f"{name}.npz", train=graph.train)
    for index, (name, settings) in enumerate(selected):
        case = write_program(directory / str(index), graphs[name], settings)
        cases.append(case | {"dataset": name, "title": GRAPH_TITLES[name]})
    (directory / "cases.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    main()
