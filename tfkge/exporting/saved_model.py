"""Writes a SavedModel that needs nothing but TensorFlow, with signatures by id and by name."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfkge.backend import tf, traced
from tfkge.data.vocabulary import Vocabulary
from tfkge.exporting.metadata import Metadata, compute_checksum
from tfkge.exporting.saved_model_reader import ARCHIVE, list_model_files
from tfkge.serving.arrays import list_signatures
from tfkge.serving.inference_graph import Formulas
from tfkge.serving.protocol import NO_ID, NO_SCORE
from tfkge.serving.signatures import Outputs, get_signature
from tfkge.serving.tensorflow_program import Tracer, save_module

_BY_NAME = ("top_k", "top_k_among", "score_triples", "vectors")
_DEFAULT_K = 10


def write_saved_model(
    directory: Path, formulas: Formulas, arrays: Mapping[str, np.ndarray], metadata: Metadata
) -> None:
    # Variables, because constants would live in the graph, which is limited to 2 GB.
    root, tracer = tf.Module(), Tracer(formulas, arrays)
    with tf.device("CPU:0"):
        root.arrays = {
            name: tf.Variable(array, trainable=False, shape=tracer.specs[name].shape)
            for name, array in arrays.items()
        }
        root.names = _LabelLookup(metadata)

    def trace_by_id(name: str) -> Callable[..., Outputs]:
        signature = tracer.trace_signature(name)

        def call(**ids: tf.Tensor) -> Outputs:
            # Gathering straight from a variable makes every later read of it a copy.
            return signature(tf.nest.map_structure(tf.convert_to_tensor, {**root.arrays}), **ids)

        return traced(call).get_concrete_function(**get_signature(name, formulas.schema)[1])

    functions = {name: trace_by_id(name) for name in list_signatures(arrays, on_device=True)}
    for name in _BY_NAME:
        functions[f"{name}_by_name"] = root.names.wrap_signature(functions[name])
    top_k = functions["top_k_by_name"]
    functions[tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY] = _wrap_with_k_per_query(top_k)
    functions |= {name: _wrap_with_defaults(top_k, name) for name in ("tails", "heads")}
    save_module(root, directory, functions)
    checksums = {name: compute_checksum(directory / name) for name in list_model_files(directory)}
    (directory / ARCHIVE).parent.mkdir()
    metadata.append_to(directory / ARCHIVE, {"checksums": checksums})


def _wrap_with_k_per_query(top_k: Any) -> Callable[..., Outputs]:
    """Wraps `top_k` to take one `k` or one for each query, as TF Serving's "instances" need."""

    def call(k: tf.Tensor, **query: tf.Tensor) -> Outputs:
        outputs = top_k(k=tf.reduce_max(k), **query)
        mask = tf.range(tf.shape(outputs["ids"])[1]) < tf.reshape(k, [-1, 1])
        padding = {"ids": NO_ID, "scores": NO_SCORE}
        return {
            name: tf.where(mask, values, padding.get(name, tf.zeros([], values.dtype)))
            for name, values in outputs.items()
        }

    specs = top_k.structured_input_signature[1] | {"k": tf.TensorSpec(None, tf.int32, "k")}
    return traced(call).get_concrete_function(**specs)


def _wrap_with_defaults(top_k: Callable[..., Outputs], direction: str) -> Callable[..., Outputs]:
    """Wraps `top_k` to take an entity and a relation: a REST request must give every input."""

    def call(entity: tf.Tensor, relation: tf.Tensor) -> Outputs:
        empty = tf.zeros_like(entity)
        query = {"entities": entity, "relations": relation, "directions": empty + direction}
        return top_k(**query, k=tf.constant(_DEFAULT_K), exclude=empty[:, None])

    names = ("entity", "relation")
    return traced(call).get_concrete_function(*(tf.TensorSpec([None], tf.string, x) for x in names))


class _LabelLookup(tf.Module):
    """Translates a signature's string inputs to ids, and its output ids to strings."""

    def __init__(self, metadata: Metadata) -> None:
        super().__init__()
        entities = Vocabulary.from_bytes(metadata.entities)
        self.entity_ids = _make_lookup_table(entities)
        self.relation_ids = _make_lookup_table(Vocabulary.from_bytes(metadata.relations))
        self.direction_ids = _make_lookup_table(Vocabulary(["tails", "heads"]))
        # `NO_ID` maps to the leading empty string.
        self.texts = {
            output: tf.Variable(tf.constant(np.array(["", *texts], object)), trainable=False)
            for output, texts in [("labels", entities.labels), ("names", entities.names)]
            if texts is not None
        }

    def wrap_signature(self, signature: Any) -> Callable[..., Outputs]:
        def call(**inputs: tf.Tensor) -> Outputs:
            outputs = signature(**{name: self._look_up_ids(name, x) for name, x in inputs.items()})
            if "ids" in outputs:
                indices = outputs["ids"] - NO_ID
                outputs |= {name: tf.gather(texts, indices) for name, texts in self.texts.items()}
            return outputs

        text_specs = {
            name: spec if name == "k" else tf.TensorSpec(spec.shape, tf.string, name)
            for name, spec in signature.structured_input_signature[1].items()
        }
        return traced(call).get_concrete_function(**text_specs)

    def _look_up_ids(self, input_name: str, value: tf.Tensor) -> tf.Tensor:
        if input_name == "k":
            return value
        if input_name == "triples":
            kinds = "entities", "relations", "entities"
            return tf.stack([*map(self._look_up_ids, kinds, tf.unstack(value, axis=1))], axis=1)
        tables = {"relations": self.relation_ids, "directions": self.direction_ids}
        ids = tables.get(input_name, self.entity_ids).lookup(value)
        return tf.ensure_shape(tf.cast(ids, tf.int32), value.shape)


def _make_lookup_table(vocabulary: Vocabulary) -> tf.Module:
    """Makes a mutable table, which is saved with the variables and not in the graph."""
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, NO_ID)
    texts = [*vocabulary.labels, *(vocabulary.names or ())]
    table.insert(tf.constant(np.array(texts, object)), vocabulary.ids(texts).astype(np.int64))
    return table
