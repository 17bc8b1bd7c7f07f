"""The graphs that load by name, with their pinned URLs and checksums."""

import csv
import dataclasses
import gzip
import hashlib
import io
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tfkge.data import catalogue_features
from tfkge.utils.errors import ParameterError, UserError
from tfkge.utils.files import write_atomically

_CONVE = "https://github.com/TimDettmers/ConvE/raw/f3c0eb286025410fa5b4c04696c918264163d0ca"
_CODEX = "https://github.com/tsafavi/codex/raw/3132e426c2a6b643b70bad679905a3a6270be440"
_AIR_ROUTES = "https://github.com/krlawrence/graph/raw/586b88275f1c4e7dfa487851e9692e595ba933d2"
_KG_BERT = "https://github.com/yao8839836/kg-bert/raw/0b8f625108efcb9b43603b6840f2548ff3d3c973"
_WIKIDATA = (
    "https://github.com/villmow/datasets_knowledge_embedding/raw/"
    "9e392453d6804d1f51c13e5650ae58ed48b638d5"
)
_MMKB = "https://github.com/mniepert/mmkb/raw/dc1c89cac110ddbb9944d6ed5ab2b3c2339d320c"
_TIMEOUT_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Dataset:
    """One archive, or the files of one directory. A dataset without a `url` is bundled."""

    description: str
    url: str = ""  # of the directory that holds the files
    checksums: dict[str, str] = dataclasses.field(default_factory=dict)  # SHA-256 by file name
    directory: str = ""  # separates files with names as common as train.txt
    # Downloads the upstream files under `url`, and returns tables with a header, by file name.
    build: Callable[[str], dict[str, bytes]] | None = None


@dataclasses.dataclass(frozen=True)
class FeatureTable:
    """A graph's table of entity features. Without `urls`, it is bundled."""

    file: str
    urls: tuple[str, ...] = ()
    convert: Callable[..., bytes] = bytes  # from the text at each URL to the table
    checksum: str = ""  # SHA-256 of the table's sorted lines, if it is known


def _build_air_routes(url: str) -> dict[str, bytes]:
    """Converts the node and edge tables, and holds out routes with both directions together."""
    nodes, edges = (
        csv.DictReader(io.StringIO(_download(f"{url}/air-routes-latest-{name}.csv").decode()))
        for name in ("nodes", "edges")
    )
    labels = {
        row["~id"]: f"{row['~label']}:{row['code:string']}".removeprefix("airport:")
        for row in nodes
    }
    triples = [(labels[row["~from"]], row["~label"], labels[row["~to"]]) for row in edges]
    pairs = dict.fromkeys(frozenset([h, t]) for h, r, t in triples if r == "route")
    draws = dict(zip(pairs, np.random.default_rng(0).random(len(pairs)), strict=True))
    lines = {f"{name}.tsv": ["head\trelation\ttail\n"] for name in ("train", "valid", "test")}
    for h, r, t in triples:
        draw = draws.get(frozenset([h, t]), 0)
        split = "train" if draw < 0.8 else "valid" if draw < 0.9 else "test"
        lines[f"{split}.tsv"].append(f"{h}\t{r}\t{t}\n")
    return {name: "".join(rows).encode() for name, rows in lines.items()}


CATALOGUE = {
    "geo": Dataset("Countries, cities, borders and languages, from geonames.org (CC BY 4.0)."),
    "wn18rr": Dataset(
        "WN18RR: relations between WordNet's word senses (Dettmers et al. 2018).",
        _CONVE,
        {"WN18RR.tar.gz": "1eb9152f804c140d163462c0d49f65e5a0b30ab5fbb375c5e3353c11a6249060"},
    ),
    "fb15k237": Dataset(
        "FB15k-237: general facts from Freebase (Toutanova and Chen 2015).",
        _CONVE,
        {"FB15k-237.tar.gz": "311df7930f842a02979eaa7a802484a6afe62303c07f915f1e6edbc30cbe05e8"},
    ),
    "umls": Dataset(
        "UMLS: relations between biomedical concept types.",
        _CONVE,
        {"umls.tar.gz": "26223aa91f0ec8db2324e0f489b9a4425e04d1d0df72ce5cfd62af4b91aee6fd"},
    ),
    "kinship": Dataset(
        "Kinship: the kinship terms that 104 people use for each other.",
        _CONVE,
        {"kinship.tar.gz": "a3cb9ca67213eb38133aebc12901195e283d844ebd59f1a6cbf2d4fa12ced4e6"},
    ),
    "nations": Dataset(
        "Nations: political and economic relations between 14 countries.",
        _CONVE,
        {"nations.tar.gz": "feb3e3e027103089934ea7dfb67d2048d8a43e65d6757a86f2e037acb66f640b"},
    ),
    "codex_s": Dataset(
        "CoDEx-S: facts from Wikidata, with verified false triples (Safavi and Koutra 2020).",
        f"{_CODEX}/data/triples/codex-s",
        {
            "train.txt": "64f93b7f314f3936a6f65739721429db3f6a7c8f5a1e1104ec3bb544f7434f59",
            "valid.txt": "3831c0e57daef03c3a18cdd1a72e370b496f696c5218883d35c7d2ab8a6a772c",
            "test.txt": "27127fcb34688c4778e88a39ef3c9b540807da846021e9d9685660ac1838aca1",
            "valid_negatives.txt": (
                "c1d84860d6ee786419f1f118d0e9479c6614283b3e267afc158734389036901f"
            ),
            "test_negatives.txt": (
                "d3fb32c41f3be26d09484ace571965806f1ade0ca712551b0de684c283cdbb22"
            ),
        },
        directory="codex-s",
    ),
    "air_routes": Dataset(
        "Air routes between 3,504 airports, with their countries (Kelvin Lawrence, Apache-2.0).",
        f"{_AIR_ROUTES}/sample-data",
        {
            "train.tsv": "b1505ab93a5c4407435f128c7333922eac6b5c5b54e4afc1376eadae4a89ce7e",
            "valid.tsv": "40fb832da50b86bde3b572dcc8c59098bc90638b75d86d4d0b8d97927da05113",
            "test.tsv": "693e3c85cf5927a971637f06d50fc7d03e514bc2baac8daccde70624035d2064",
        },
        directory="air-routes",
        build=_build_air_routes,
    ),
}

FEATURE_TABLES = {
    "geo": FeatureTable("geo_entities.tsv"),
    "wn18rr": FeatureTable(
        "wn18rr.tsv.gz",
        (f"{_KG_BERT}/data/WN18RR/entity2text.txt",),
        catalogue_features.convert_wordnet,
        "4b719f496fbd67365fa367ed84e1942d6a2f1ed38d54221a06e1d2a5c3bbe371",
    ),
    "fb15k237": FeatureTable(
        "fb15k237.tsv.gz",
        (
            f"{_KG_BERT}/data/FB15k-237/entity2text.txt",
            f"{_WIKIDATA}/FB15k-237/entity2wikidata.json",
            f"{_MMKB}/FB15K/FB15K_NumericalTriples.txt",
        ),
        catalogue_features.convert_freebase,
    ),
    "air_routes": FeatureTable(
        "air-routes.tsv.gz",
        (f"{_AIR_ROUTES}/sample-data/air-routes-latest-nodes.csv",),
        catalogue_features.convert_airports,
        "c2cca7a9e8bd03425d8e7c4d0fca33579ad1cfe763e11090cdfe4569a415551d",
    ),
}


def find_catalogue_name(text: str) -> str | None:
    """Finds the catalogue's spelling of a name such as "FB15k-237"."""

    def normalize_name(name: str) -> str:
        return name.lower().replace("-", "").replace("_", "")

    return next((name for name in CATALOGUE if normalize_name(name) == normalize_name(text)), None)


def fetch_dataset(name: str) -> list[Path]:
    """Returns a dataset's verified files: from TFKGE_ARCHIVES, the cache, or a download."""
    dataset = CATALOGUE[name]
    if not dataset.url:
        return [Path(__file__).with_name(f"{name}.tsv")]
    return [_fetch_file(dataset, file) for file in dataset.checksums]


def fetch_features(name: str | None) -> Path:
    """Returns the table of entity features of a catalogue graph, from where its files come."""
    if not (table := FEATURE_TABLES.get(name or "")):
        template = "{entity_features=catalogue} needs one of {} as the {dataset}. Give a file."
        raise ParameterError(template, ", ".join(FEATURE_TABLES))
    if not table.urls:
        return Path(__file__).with_name(table.file)

    def build(_: str) -> dict[str, bytes]:
        content = table.convert(*(_download(url).decode() for url in table.urls))
        return {table.file: gzip.compress(content, mtime=0)}

    dataset = Dataset("", ", ".join(table.urls), {table.file: table.checksum}, "entities", build)
    return _fetch_file(dataset, table.file)


def _fetch_file(dataset: Dataset, file: str) -> Path:
    def is_valid(content: bytes, name: str = file) -> bool:
        try:
            content = gzip.decompress(content) if name.endswith(".tsv.gz") else content
        except (OSError, EOFError, zlib.error):
            return False
        if dataset.build:  # its checksums are of the sorted lines
            content = b"".join(sorted(content.splitlines(keepends=True)))
        return dataset.checksums[name] in ("", hashlib.sha256(content).hexdigest())

    url, relative = (
        dataset.url if dataset.build else f"{dataset.url}/{file}",
        Path(dataset.directory, file),
    )
    archives = os.environ.get("TFKGE_ARCHIVES")
    if archives and (path := Path(archives).expanduser() / relative).is_file():
        if not is_valid(path.read_bytes()):
            raise UserError(f"{path} has the wrong checksum. Delete it to download it from {url}")
        return path
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    path = Path(os.environ.get("TFKGE_CACHE") or cache_home / "tfkge").expanduser() / relative
    if path.is_file() and is_valid(path.read_bytes()):
        return path
    try:
        contents = dataset.build(url) if dataset.build else {file: _download(url)}
        if not all(is_valid(content, name) for name, content in contents.items()):
            raise ValueError("wrong checksum")
    except (OSError, ValueError, KeyError, csv.Error) as error:
        files = ", ".join(str(Path(dataset.directory, name)) for name in dataset.checksums)
        reason = (
            "unexpected content" if isinstance(error, KeyError) else getattr(error, "reason", error)
        )
        raise UserError(
            f"Could not download {url} ({reason}).\n"
            f"Put {files} in a directory, and set TFKGE_ARCHIVES to that directory."
        ) from None
    for name, content in contents.items():
        with write_atomically(path.with_name(name)) as temporary_path:
            temporary_path.write_bytes(content)
    return path


def _download(url: str) -> bytes:
    import http.client  # these imports would slow down every command
    import urllib.request

    from tqdm import tqdm

    title, content = f"Downloading {url.rpartition('/')[2]}", io.BytesIO()
    try:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            tqdm.wrapattr(response, "read", total=response.length, desc=title) as source,
        ):
            shutil.copyfileobj(source, content)
    except http.client.HTTPException as error:
        raise OSError(error) from error
    return content.getvalue()
