"""Adds rows to a model's entity features, without training."""

import numpy as np

from tfkge.data.entity_features import EntityFeatures, FeatureColumn, get_row_shape
from tfkge.serving.loaded_model import LoadedModel
from tfkge.serving.program import call_in_batches
from tfkge.serving.quantization import Arrays, append_rows, decode_ids, encode_ids
from tfkge.storage.run_model import RunModel

_BATCH_SIZE, _MAX_BATCH_ELEMENTS = 64, 2**23


def pad_features(model: LoadedModel, features: EntityFeatures | None, count: int) -> EntityFeatures:
    """Pads `features` to `count` rows, with missing values in each of the model's columns."""
    if features is None:
        columns = (
            FeatureColumn(
                x["name"], x["kind"], np.zeros((0, *get_row_shape(x["kind"], x["format"])))
            )
            for x in model.feature_formats or ()
        )
        features = EntityFeatures(tuple(columns))
    return features.take(np.where(np.arange(count) < len(features), np.arange(count), -1))


def encode_new_entities(
    model: LoadedModel, features: EntityFeatures, embeddings: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Encodes `[n]` rows of `features`.

    Args:
        model: has entity features.
        features: with the model's columns.
        embeddings: `[n, dim]` from fold-in, or 0 for an entity that no fact gives one.

    Returns:
        `[n, dim + biases]` embedding rows from the features alone, and encoder vectors.
    """
    assert model.feature_schema
    if embeddings is None:
        embeddings = np.zeros((len(features), model.description["architecture"]["dim"]))
    from tfkge.features.preprocessing import prepare_raw_input  # imports pyarrow

    terms, values = prepare_raw_input(model.feature_schema, features)
    inputs = {"terms": terms, "values": values, "vectors": embeddings}
    rows, vectors = call_in_batches(
        model.program,
        "encode_entities",
        np.arange(len(features))[:, None],
        min(_BATCH_SIZE, _MAX_BATCH_ELEMENTS // len(model.entities)),
        ["rows", "encoder_vectors"],
        lambda batch: {name: x[batch[:, 0]] for name, x in inputs.items() if x.shape[1]},
    )
    return rows, vectors


def append_features(model: LoadedModel, features: EntityFeatures, embeddings: np.ndarray) -> Arrays:
    """Returns the arrays that `features` change. `embeddings` is as for `encode_new_entities`."""
    assert model.feature_schema
    stored = model.program.arrays
    # A run's program omits the arrays that only a device reads.
    arrays = model.read_feature_arrays() if isinstance(model, RunModel) else stored
    index = {
        name: decode_ids(values) if values.dtype.kind == "i" else values
        for name, values in arrays.items()
        if name.startswith("feature_") and not name.startswith("feature_vector")
    }
    from tfkge.features.index import append_to_feature_index  # imports pyarrow

    changed, rows = append_to_feature_index(model.feature_schema, index, features)
    rows["encoder_vectors"] = encode_new_entities(model, features, embeddings)[1]
    result = {x: encode_ids(changed[x], stored[x].dtype) for x in changed.keys() & stored.keys()}
    for name in rows.keys() & stored.keys():
        result |= append_rows(stored, name, rows[name])
    return result
