"""The catalogue as TensorFlow Datasets builders. Importing this module registers them.

    import tensorflow_datasets as tfds
    import tfkge.data.tfds_builders

    train = tfds.load("wn18rr", split="train")  # {"head", "relation", "tail"}, as strings

Training does not use them: TFDS takes longer to write its records than a short run takes.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from tfkge.data import Graph, load_graph
from tfkge.data.catalogue import CATALOGUE
from tfkge.data.graph import PARTS


class _LocalInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Skips the request to Google Cloud, which does not host these datasets."""


class CatalogueBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Builds the catalogue's graph of the same `name`, from the files that `load_graph` uses."""

    VERSION = tfds.core.Version("2.0.0")

    def download_and_prepare(self, *, download_config: Any = None, **options: Any) -> None:
        config = download_config or tfds.download.DownloadConfig()
        local = dataclasses.replace(config, try_download_gcs=False)
        super().download_and_prepare(download_config=local, **options)

    def _info(self) -> tfds.core.DatasetInfo:
        features = {role: tfds.features.Text() for role in ("head", "relation", "tail")}
        return _LocalInfo(
            builder=self,
            description=CATALOGUE[self.name].description,
            features=tfds.features.FeaturesDict(features),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator]:
        graph = load_graph(self.name)
        return {
            name.replace("valid", "validation"): self._generate_examples(graph, graph.split(name))
            for name in PARTS
            if len(graph.split(name))
        }

    def _generate_examples(self, graph: Graph, triples: np.ndarray) -> Iterator[tuple[int, dict]]:
        entities, relations = graph.entities.labels, graph.relations.labels
        for key, (h, r, t) in enumerate(triples.tolist()):
            yield key, {"head": entities[h], "relation": relations[r], "tail": entities[t]}


BUILDERS = {
    name: type(name.title(), (CatalogueBuilder,), {"name": name, "__module__": __name__})
    for name in CATALOGUE
}
