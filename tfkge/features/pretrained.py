"""Pretrained static token embeddings, which only initialise the encoder's term vectors."""

import collections
from typing import NamedTuple

import numpy as np

from tfkge.data.entity_features import EntityFeatures
from tfkge.features.tokenization import hash_string, split_words
from tfkge.utils.errors import Parameter, ParameterError, import_extra

_MAX_WORD_COUNT = 100_000


class WordVectors(NamedTuple):
    """The pretrained vectors of `[n]` words."""

    hashes: np.ndarray  # [n]
    vectors: np.ndarray  # [n, width]

    def project(self, width: int) -> "WordVectors":
        """Keeps `width` principal components, padded with zeros, and scales rows to an RMS of 1."""
        centered = self.vectors - self.vectors.mean(axis=0)
        vectors = centered @ np.linalg.eigh(centered.T @ centered)[1][:, ::-1][:, :width]
        vectors *= width**0.5 / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return WordVectors(self.hashes, np.pad(vectors, [(0, 0), (0, width - vectors.shape[1])]))


def load_word_vectors(text_encoder: str, features: EntityFeatures) -> WordVectors:
    """Embeds the most frequent words of `features` with a Model2Vec model.

    Args:
        text_encoder: a directory, or a name on the Hugging Face Hub, which is downloaded.
        features: a table with a name or a text column.
    """
    parameter = Parameter("text_encoder", text_encoder)
    counts: collections.Counter[str] = collections.Counter()
    for column in features.select("name", "text"):
        for text in column.values:
            counts.update(text.lower().split())
    spellings: dict[str, str] = {}  # a word may have lost a final s, which the model expects
    for token, _ in counts.most_common(_MAX_WORD_COUNT):
        for word in split_words(token):
            spellings.setdefault(word, word + "s" if word + "s" in token else word)
    if not spellings:
        raise ParameterError("{} needs a name or a text column in {entity_features}.", parameter)
    model2vec = import_extra("model2vec", "A pretrained text encoder")
    try:
        model = model2vec.StaticModel.from_pretrained(text_encoder, force_download=False)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ParameterError(
            "{} is not a readable Model2Vec model: {}", parameter, reason
        ) from None
    vectors = model.encode(list(spellings.values()), normalize=True)
    hashes = np.array([hash_string(word) for word in spellings], np.int32)
    is_known = vectors.any(axis=1)
    if not is_known.any():
        raise ParameterError("{} has no token of the text in {entity_features}.", parameter)
    return WordVectors(hashes[is_known], vectors[is_known].astype(np.float32))
