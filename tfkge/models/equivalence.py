"""HolE = spectral HolE = ComplEx (Hayashi and Shimbo 2017), as conversions of trained models.

Each constant of the equivalence is folded into the relation vectors, so scores stay the same.
"""

import numpy as np

from tfkge.models.link_model import LinkModel
from tfkge.ops.spectral import (
    compute_product_scale,
    count_real_frequencies,
    from_spectrum,
    to_spectrum,
)
from tfkge.utils.errors import UserError

EQUIVALENT = ("hole", "spectral_hole", "complex")


def convert(model: LinkModel, to: str) -> LinkModel:
    """Converts `model` to the scoring model `to`, with the same scores.

    HolE and spectral HolE share their dimension `d`. As ComplEx they have `d // 2 + 1` complex
    coordinates, and a ComplEx with `n` coordinates becomes a HolE of dimension `2n + 1`.
    """
    source = model.scorer.model_name
    if source not in EQUIVALENT or to not in EQUIVALENT or source == to:
        raise UserError(f"Cannot convert {source} to {to}: choose two of {', '.join(EQUIVALENT)}.")
    entities, relations = model.entity_table.numpy(), model.scorer.relation_table.numpy()

    if source == "hole":
        entities, relations = to_spectrum(entities), to_spectrum(relations)
    elif source == "complex":
        entities, relations = (np.pad(x, ((0, 0), (1, 0))) for x in (entities, relations))
        relations = relations / compute_product_scale(model.dim + 1)

    if to == "hole":
        entities, relations = from_spectrum(entities), from_spectrum(relations)
    elif to == "complex":
        entities, relations = (
            _unpack_to_complex(entities),
            _unpack_to_complex(relations * compute_product_scale(model.dim)),
        )

    converted = LinkModel(
        to, model.num_entities, model.num_relations, entities.shape[1], model.bias
    )
    converted.entity_table.assign(entities)
    converted.bias_table.assign(model.bias_table)
    converted.scorer.relation_table.assign(relations)
    return converted


def _unpack_to_complex(packed: np.ndarray) -> np.ndarray:
    """Gives each real frequency an imaginary part of zero."""
    dim = packed.shape[1]
    reals = count_real_frequencies(dim)
    return np.insert(packed, [(dim + reals) // 2] * reals, 0.0, axis=1)
