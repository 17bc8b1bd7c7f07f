"""Tests of directories and archives of splits."""

import gzip
import io
import logging
import subprocess
import sys
import tarfile
import zipfile

import pandas as pd
import pytest
from sample_graph import FACTS, format_rows, get_error, get_triples, write_source

from tfkge.data import ReadOptions, Vocabulary, load_graph, read_facts
from tfkge.data.loading import read_unsplit
from tfkge.data.readers import sources
from tfkge.utils import limits
from tfkge.utils.errors import UserError

FILES = {
    "train.txt": "a\tr\tb\nb\tr\tc\nc\ts\ta\n",
    "valid.txt": "a\tr\tc\n",
    "test.txt": "b\ts\ta\nnew\tr\ta\n",
    "test_negatives.txt": "c\tr\tc\n",
}


def write_collection(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif path.suffix == ".gz":
        with tarfile.open(path, "w:gz") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content.encode()))
    else:
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_text(content)
    return path


@pytest.mark.parametrize("name", ["directory", "data.zip", "data.tar.gz"])
@pytest.mark.parametrize("prefix", ["", "kg/"])
def test_splits_are_kept_as_given(tmp_path, name, prefix):
    files = {prefix + file: content for file, content in FILES.items()}
    graph = load_graph(
        write_collection(tmp_path / name, files | {"README.md": "x", "__MACOSX/._train.txt": ""})
    )
    assert graph.entities.labels == ["a", "b", "c", "new"]
    assert graph.train.tolist() == [[0, 0, 1], [1, 0, 2], [2, 1, 0]]
    assert graph.valid.tolist() == [[0, 0, 2]]
    assert graph.test.tolist() == [[1, 1, 0], [3, 0, 0]]
    assert graph.test_negatives.tolist() == [[2, 0, 2]] and graph.valid_negatives.shape == (0, 3)
    assert "absent from training: 1 in test" in graph.notices[0]


def test_other_usual_file_names(tmp_path):
    names = ("KG_Train.TSV", "dev.csv", "kg-test.txt", "test_negatives")
    renamed = write_collection(tmp_path / "renamed", dict(zip(names, FILES.values(), strict=True)))
    reference = write_collection(tmp_path / "reference", FILES)
    assert load_graph(renamed).fingerprint() == load_graph(reference).fingerprint()


def test_files_that_are_not_read_are_named(tmp_path):
    graph = load_graph(write_collection(tmp_path, FILES | {"extra.tsv": "a\tr\tz\n"}))
    assert graph.notices[0] == "Did not read 1 other file: 'extra.tsv'."


def test_directory_named_like_a_catalogue_graph(tmp_path, monkeypatch):
    monkeypatch.chdir(write_collection(tmp_path / "geo", FILES).parent)
    assert "give ./geo" in load_graph("geo").notices[0]
    assert len(load_graph("./geo").train) == 3


def test_an_archive_of_one_file_is_that_file(tmp_path):
    assert (
        len(
            load_graph(
                write_collection(tmp_path / "a.zip", {"facts.tsv": FILES["train.txt"]})
            ).train
        )
        == 3
    )


def test_a_fact_stays_in_its_first_split(tmp_path):
    graph = load_graph(
        write_collection(tmp_path, FILES | {"test.txt": "a\tr\tb\na\tr\tc\nb\ts\ta\n"})
    )
    assert graph.test.tolist() == [[1, 1, 0]]
    assert "Dropped 2 duplicate triples from test" in graph.notices[0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({name: "x\ty\tz\n" + rows for name, rows in FILES.items()}, "could be a header"),
        (FILES | {"train.csv": "a,r,b"}, "could be the train file"),
        ({"test.txt": "a\tr\tb"}, "no train file"),
        (FILES | {"train.txt": ""}, "train.txt has no triples"),
        (FILES | {"valid.txt": "a\tr\tb\na\tr\n"}, "valid.txt, line 2"),
    ],
)
def test_invalid_directories_are_rejected(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        load_graph(write_collection(tmp_path, files))


@pytest.mark.parametrize("name", ["data.zip", "data.tar.gz"])
def test_nothing_is_unpacked(tmp_path, monkeypatch, name):
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    path = write_collection(
        tmp_path / "inner" / name, FILES | {"../out.txt": "x", f"{tmp_path}/abs.txt": "x"}
    )
    assert len(load_graph(path).train) == 3
    assert set(tmp_path.rglob("*")) == {path.parent, path}


def test_links_are_not_followed(tmp_path):
    link = tarfile.TarInfo("train.txt")
    link.type, link.linkname = tarfile.SYMTYPE, str(write_collection(tmp_path, FILES) / "train.txt")
    with tarfile.open(tmp_path / "link.tar", "w") as archive:
        archive.addfile(link)
    with pytest.raises(UserError, match="no train file"):
        load_graph(tmp_path / "link.tar")


@pytest.mark.parametrize("name", ["data.zip", "data.tar.gz"])
def test_corrupt_archive_never_gives_other_triples(tmp_path, name):
    path = write_collection(tmp_path / name, FILES)
    intact, expected, rejected_count = path.read_bytes(), load_graph(path).fingerprint(), 0
    flipped = [intact[:i] + bytes([intact[i] ^ 4]) + intact[i + 1 :] for i in range(0, 160, 3)]
    for content in (*flipped, intact[:-5], intact[:50]):
        path.write_bytes(content)
        try:
            assert load_graph(path).fingerprint() == expected
        except UserError:
            rejected_count += 1
    assert rejected_count > 10


def test_excessive_size_is_rejected_from_the_tar_header(tmp_path):
    member = tarfile.TarInfo("train.txt")
    member.size = 10**12
    (tmp_path / "huge.tar.gz").write_bytes(gzip.compress(member.tobuf()))
    with pytest.raises(UserError, match="unpacks to at least 1,000,000 MB"):
        load_graph(tmp_path / "huge.tar.gz")


def test_excessive_compression_ratio_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_MIN_CHECKED_BYTES", 100_000)
    rows = "a\tr\tb\n" * 200_000
    (tmp_path / "bomb.tsv.gz").write_bytes(gzip.compress(rows.encode()))
    for path in (
        tmp_path / "bomb.tsv.gz",
        write_collection(tmp_path / "bomb.zip", {"train.txt": rows}),
    ):
        with pytest.raises(UserError, match="over 200 times its size"):
            load_graph(path)


def test_graph_that_exceeds_memory_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 100)
    with pytest.raises(UserError, match="GB of memory"):
        load_graph(write_collection(tmp_path, FILES))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce RLIMIT_AS")
def test_memory_limit_respects_rlimits():
    code = (
        "import resource; from tfkge.utils import limits; "
        "resource.setrlimit(resource.RLIMIT_AS, (2**30, -1)); print(limits.get_memory_limit())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code])) == 2**30


@pytest.mark.parametrize("collection", ["kg", "kg.zip"])
@pytest.mark.parametrize(
    "names",
    [
        "data/train-00000-of-00002.csv data/train-00001-of-00002.csv data/test-00000-of-00001.csv",
        "train/part-0.csv train/part-1.csv test/part-0.csv",
        "train.csv/part-00000-c000.csv train.csv/part-00001-c000.csv test.csv/part-00000-c000.csv",
        "split=train/data0.csv split=train/data1.csv split=test/data0.csv",
        "Training/0000.csv Training/0001.csv Testing/0000.csv",
        "training_birds.csv training_birds.csv testing_birds.csv",
        "train_triplets.txt train_triplets.txt test_triplets.txt",
        "trainSet.csv trainSet.csv testset.csv",
        "data2024_train.csv data2024_train.csv data2024_test.csv",
        "kg.csv kg.csv test.csv",
        "kg.csv kg.csv kg_test.csv",
    ],
)
def test_supplied_splits_of_pairs_are_kept(tmp_path, collection, names):
    files = {}
    for name, facts in zip(names.split(), (FACTS[:3], FACTS[3:7], FACTS[7:]), strict=True):
        files[name] = files.get(name, "source,target\n") + format_rows("{h},{t}", facts)
    graph = load_graph(write_collection(tmp_path / collection, files), valid_fraction=0)
    assert get_triples(graph) == [(head, "kg", tail) for head, _, tail in FACTS]
    assert len(graph.test) == 1 and not graph.drawn


def test_split_directories_with_one_file_per_relation(tmp_path):
    files = {"train/likes.csv": "a,b\nb,c", "train/owns.csv": "a,c\nb,c", "test/owns.csv": "a,b"}
    graph = load_graph(write_source(tmp_path, files))
    assert graph.relations.labels == ["likes", "owns"]
    assert get_triples(graph, "test") == [("a", "owns", "b")]


def test_split_word_in_a_relation_name_and_pooling_warning(tmp_path, caplog):
    files = dict.fromkeys(["blood_test.csv", "likes.csv", "train_station.csv"], "a,b\na,c")
    with caplog.at_level(logging.WARNING, "tfkge"):
        graph = load_graph(write_source(tmp_path, files))
    assert graph.relations.labels == ["blood_test", "likes", "train_station"]
    assert "no train file" in caplog.text


@pytest.mark.parametrize("keys", [["relation"], ["year", "relation"], ["head"]])
def test_partitioned_parquet(tmp_path, keys):
    frame = pd.DataFrame(FACTS, columns=["head", "relation", "tail"]).assign(year=2024)
    frame["relation"] = frame["relation"].replace({"shelters": "test", "lives_in": "in/at"})
    frame.to_parquet(tmp_path, partition_cols=keys, basename_template="data{i}.parquet")
    (tmp_path / "_SUCCESS").touch()
    graph = load_graph(tmp_path, where="year=2024")
    assert sorted(get_triples(graph)) == sorted(map(tuple, frame.values[:, :3])) and graph.drawn


@pytest.mark.parametrize("name", ["entity_to_id.tsv", "ent2id.txt", "id2name.tsv", "node_ids.tsv"])
def test_id_map_is_skipped_by_name(tmp_path, name):
    files = {"facts.tsv": format_rows("{h}\t{r}\t{t}"), name: "oak\t0\nfern\t1\nowl\t2\n"}
    graph = load_graph(write_source(tmp_path, files))
    assert get_triples(graph) == FACTS and name in " ".join(graph.notices)


def test_id_map_is_rejected_by_content(tmp_path):
    files = {"facts.tsv": format_rows("{h}\t{r}\t{t}"), "x.tsv": "oak\tQ1\nfern\tQ2\nowl\tQ3\n"}
    assert "x.tsv is one-to-one" in get_error(write_source(tmp_path, files))
    assert len(load_graph(tmp_path / "kg", relation_name="same_as").train) > len(FACTS)


def test_neo4j_header_files(tmp_path):
    files = {"links_header.csv": ":START_ID,:END_ID,:TYPE\n", "plants_header.csv": "id:ID,name\n"}
    files |= {"links-part1.csv": format_rows("{h},{t},{r}"), "plants.csv": "oak,Oak\n"}
    assert read_facts(write_source(tmp_path, files)) == FACTS
    assert "line 2, has 2" in get_error(write_source(tmp_path, {"links-part2.csv": "a,b,r\na,b"}))


def test_skip_unknown(tmp_path):
    graph = load_graph(write_collection(tmp_path, FILES), skip_unknown=True)
    assert get_triples(graph, "test") == [("b", "s", "a")] and "new" not in graph.entities
    assert "Skipped 1 triple with an unknown" in graph.notices[0]
    options, entities = ReadOptions(skip_unknown=True), Vocabulary(["wood", "owl", "oak"])
    graph = read_unsplit(FACTS, options, ["grows_in", "lives_in"], entities).graph
    assert get_triples(graph) == [FACTS[0], FACTS[5]]
