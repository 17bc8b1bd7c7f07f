"""Graphs by name. Downloads come from a loopback server, and real graphs from TFKGE_ARCHIVES."""

import dataclasses
import functools
import hashlib
import http.server
import os
import threading
from pathlib import Path

import pytest

from tfkge.data import load_graph
from tfkge.data.catalogue import CATALOGUE, FEATURE_TABLES, Dataset, fetch_dataset
from tfkge.data.catalogue_features import convert_airports, convert_freebase
from tfkge.evaluation.graph_statistics import leaking_relations, relation_statistics
from tfkge.utils.errors import UserError

FILES = {"train.txt": b"a\tr\tb\nb\tr\tc\n", "valid.txt": b"a\tr\tc\n", "test.txt": b"c\tr\ta\n"}


def get_archive_path(*relative):
    """Returns a path in TFKGE_ARCHIVES, or skips the test."""
    directory = os.environ.get("TFKGE_ARCHIVES")
    if not directory or not Path(directory, *relative).exists():
        pytest.skip(f"TFKGE_ARCHIVES has no {Path(*relative)}")
    return Path(directory, *relative)


def load_benchmark(name, **options):
    for file in CATALOGUE[name].checksums:
        get_archive_path(CATALOGUE[name].directory, file)
    return load_graph(name, **options)


@pytest.fixture
def toy_server(tmp_path, monkeypatch):
    """Replaces `umls` with a toy graph, and yields the served directory and the server."""
    directory = tmp_path / "served" / "toy"
    directory.mkdir(parents=True)
    for name, content in FILES.items():
        (directory / name).write_bytes(content)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        checksums = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(CATALOGUE, "umls", Dataset("A toy.", url, checksums, "toy"))
        monkeypatch.setenv("TFKGE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("TFKGE_ARCHIVES", raising=False)
        yield directory, server
        server.shutdown()


def test_a_download_shows_progress_and_is_cached(toy_server, capsys):
    assert len(load_graph("umls").train) == 2
    assert "Downloading train.txt: 100%" in capsys.readouterr().err
    assert len(load_graph("UMLS").train) == 2
    assert "Downloading" not in capsys.readouterr().err


def test_corrupt_cache_is_downloaded_again(toy_server):
    fetch_dataset("umls")[0].write_text("x\tr\ty\n")
    assert load_graph("umls").entities.labels == ["a", "b", "c"]


def test_wrong_checksum_is_refused_and_not_cached(toy_server, tmp_path):
    (toy_server[0] / "train.txt").write_text("<html>Sign in</html>")
    with pytest.raises(UserError, match="wrong checksum"):
        load_graph("umls")
    assert not list((tmp_path / "cache").rglob("*.txt"))


def test_download_error_names_the_files(toy_server):
    toy_server[1].shutdown()
    toy_server[1].server_close()
    with pytest.raises(UserError, match=r"Put toy.train.txt, .* set TFKGE_ARCHIVES"):
        load_graph("umls")


def test_archives_come_first_and_are_verified(toy_server, tmp_path, monkeypatch):
    monkeypatch.setenv("TFKGE_ARCHIVES", str(toy_server[0].parent))
    assert len(load_graph("umls").train) == 2 and not (tmp_path / "cache").exists()
    (toy_server[0] / "test.txt").write_text("x\tr\ty\n")
    with pytest.raises(UserError, match=r"test\.txt has the wrong checksum"):
        load_graph("umls")


@pytest.mark.slow
def test_tfds_load_matches_and_does_not_call_google_cloud(toy_server, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    from tfkge.data.tfds_builders import BUILDERS

    for function in ("is_dataset_on_gcs", "gcs_dataset_info_files", "gcs_path"):
        monkeypatch.setattr(gcs_utils, function, lambda *_: pytest.fail("asked Google Cloud"))
    splits = tfds.as_numpy(tfds.load("umls", data_dir=tmp_path / "tfds"))
    for name, rows in splits.items():
        lines = [b"%b\t%b\t%b\n" % (row["head"], row["relation"], row["tail"]) for row in rows]
        assert b"".join(lines) == FILES[name.replace("validation", "valid") + ".txt"]
    assert len(splits) == 3
    assert all(tfds.builder_cls(name) is BUILDERS[name] for name in CATALOGUE)


def test_features_are_downloaded_converted_and_verified(toy_server, monkeypatch):
    with pytest.raises(UserError, match="needs one of geo, wn18rr"):
        load_graph("umls", entity_features="catalogue")
    (toy_server[0] / "text.txt").write_text("b\tbee, an insect, that stings\nz\tzoo, a park\n")
    urls = (f"{CATALOGUE['umls'].url}/text.txt",)
    table = dataclasses.replace(FEATURE_TABLES["wn18rr"], urls=urls)
    monkeypatch.setitem(FEATURE_TABLES, "umls", table)
    with pytest.raises(UserError, match=r"wrong checksum.*\n.*entities.wn18rr\.tsv\.gz"):
        load_graph("umls", entity_features="catalogue")

    lines = b"b\tbee\tan insect, that stings\nentity\tname\tdescription\nz\tzoo\ta park\n"
    table = dataclasses.replace(table, checksum=hashlib.sha256(lines).hexdigest())
    monkeypatch.setitem(FEATURE_TABLES, "umls", table)
    for _ in range(2):  # then from the cache
        graph = load_graph("umls", entity_features="catalogue")
        assert graph.entities.names == ["", "bee", ""]
        (toy_server[0] / "text.txt").unlink(missing_ok=True)


def test_upstream_features_are_converted():
    wikidata = '{"/m/a": {"description": "a\\ttown"}, "/m/b": {"description": null}}'
    numbers = "/m/a\t<http://rdf.freebase.com/ns/location.location.area>\t1.5\n"
    table = convert_freebase("/m/a\tA\r\n/m/b\tB\r\n/m/c\tC\r\n", wikidata, numbers)
    header, *rows = (line.split("\t") for line in table.decode().splitlines())
    assert [" ".join(filter(None, row)) for row in rows] == [
        "/m/a A a town 1.5",
        "/m/b B",
        "/m/c C",
    ]
    assert rows[0][header.index("area")] == "1.5"
    nodes = (
        "~label,code:string,desc:string,region:string,runways:int,longest:int,elev:int,"
        "country:string,lat:double,lon:double\ncountry,US,,,,,,,,\n"
        'airport,A,"B, C",R,1,2,3,US,4,5\n'
    )
    assert convert_airports(nodes).splitlines()[1:] == [b"A\tB, C\tR\t1\t2\t3\tUS\t4\t5"]


@pytest.mark.parametrize(
    ("name", "counts"),
    [("wn18rr", (40_943, 2)), ("fb15k237", (14_541, 19)), ("air_routes", (3_504, 7))],
)
def test_benchmark_features_have_their_sizes(name, counts):
    get_archive_path("entities", FEATURE_TABLES[name].file)
    features = load_benchmark(name, entity_features="catalogue").features
    assert (features.get_present_mask().sum(), len(features.columns)) == counts


def write_air_routes(directory, triples):
    """Writes `triples` as the upstream node and edge tables."""
    labels = dict.fromkeys(label for head, _, tail in triples for label in (head, tail))
    ids = {label: index for index, label in enumerate(labels, 1)}
    nodes = ["~id,~label,type:string,code:string,desc:string", '0,version,version,1.0,"a, b"']
    for label, index in ids.items():
        kind, _, code = label.rpartition(":")
        nodes.append(f"{index},{kind or 'airport'},{kind or 'airport'},{code},")
    edges = ["~id,~from,~to,~label,dist:int"]
    edges += [f"{i},{ids[h]},{ids[t]},{r}," for i, (h, r, t) in enumerate(triples)]
    for name, lines in {"nodes": nodes, "edges": edges}.items():
        (directory / f"air-routes-latest-{name}.csv").write_text("\r\n".join(lines) + "\r\n")


def test_air_routes_holds_out_routes_with_both_directions(toy_server, monkeypatch):
    airports = [f"A{index:02}" for index in range(12)]
    triples = [(h, "route", t) for h in airports for t in airports if h != t]
    triples += [(x, "contains", "A00") for x in ("country:NA", "continent:NA")]
    write_air_routes(toy_server[0], triples)
    dataset = dataclasses.replace(CATALOGUE["air_routes"], url=CATALOGUE["umls"].url)
    monkeypatch.setitem(CATALOGUE, "air_routes", dataset)
    with pytest.raises(UserError, match="wrong checksum"):
        load_graph("air-routes")

    checksums = {
        name: hashlib.sha256(b"".join(sorted(content.splitlines(True)))).hexdigest()
        for name, content in dataset.build(dataset.url).items()
    }
    monkeypatch.setitem(CATALOGUE, "air_routes", dataclasses.replace(dataset, checksums=checksums))
    graph = load_graph("air-routes")
    assert sorted(to_labels(graph, graph.all_triples())) == sorted(triples)
    for split in (graph.valid, graph.test):
        held_out = set(to_labels(graph, split))
        assert held_out == {(t, "route", h) for h, _, t in held_out} != set()


def to_labels(graph, triples):
    entities, relations = graph.entities.labels, graph.relations.labels
    return [(entities[h], relations[r], entities[t]) for h, r, t in triples]


def test_geo_size_and_content():
    graph = load_graph("geo", valid_fraction=0, test_fraction=0)
    query = [graph.entities.id("France"), graph.relations.id("borders")]
    tails = graph.train[(graph.train[:, :2] == query).all(axis=1), 2]
    assert {"Spain", "Italy", "Germany"} < {graph.entities.labels[tail] for tail in tails}
    assert fetch_dataset("geo")[0].stat().st_size < 300_000 and not graph.notices


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("wn18rr", (40_943, 11, 86_835, 3_034, 3_134, 0, 0)),
        ("fb15k237", (14_541, 237, 272_115, 17_535, 20_466, 0, 0)),
        ("umls", (135, 46, 5_216, 652, 661, 0, 0)),
        ("kinship", (104, 25, 8_544, 1_068, 1_074, 0, 0)),
        ("nations", (14, 55, 1_592, 199, 201, 0, 0)),
        ("codex_s", (2_034, 42, 32_888, 1_827, 1_828, 1_827, 1_828)),
        ("air_routes", (3_742, 2, 47_531, 5_204, 4_910, 0, 0)),
    ],
)
def test_benchmarks_have_their_published_sizes(name, counts):
    g = load_benchmark(name)
    parts = (g.entities, g.relations, g.train, g.valid, g.test, g.valid_negatives, g.test_negatives)
    assert tuple(map(len, parts)) == counts


def test_wordnet_names_are_short():
    entities = load_benchmark("wn18rr", names=get_archive_path("names", "wn18rr.tsv.gz")).entities
    assert entities.labels[entities.id("chieftainship")] == "00590383"
    assert sum(map(len, entities.names)) < 15 * len(entities)


def test_wn18rr_statistics_match_published():
    published = {  # hierarchy and curvature, from Table 3 of Wang et al. (2021)
        "_hypernym": (1.00, -2.46),
        "_derivationally_related_form": (0.07, -3.84),
        "_instance_hypernym": (1.00, -0.82),
        "_verb_group": (0.07, -0.50),
        "_also_see": (0.36, -2.09),
        "_has_part": (1.00, -1.43),
        "_member_of_domain_usage": (1.00, -0.74),
        "_member_of_domain_region": (1.00, -0.78),
        "_similar_to": (0.07, -1.00),
        "_member_meronym": (1.00, -2.90),
        "_synset_domain_topic_of": (0.99, -0.69),
    }
    graph = load_benchmark("wn18rr")
    for row in relation_statistics(graph):
        hierarchy, curvature = published[row["relation"]]
        assert row["hierarchy"] == pytest.approx(hierarchy, abs=0.01)
        assert row["curvature"] == pytest.approx(curvature, abs=0.35)
    assert leaking_relations(graph)["relation"][0] == "_derivationally_related_form"


def test_a_million_entities_load_and_split():
    graph = load_graph(get_archive_path("amsterdam-museum.csv.gz"))
    assert (len(graph.entities), len(graph.all_triples())) == (1_080_876, 1_360_749)
    assert len(graph.valid) == len(graph.test) == 20_000
