"""Small feature tables, written as rows, and a run that is trained with one."""

import numpy as np

import tfkge
from tfkge.data.entity_features import EntityFeatures, FeatureColumn

KINDS = {
    "name": "name",
    "summary": "text",
    "notes": "text",
    "region": "category",
    "tags": "categories",
    "weight": "number",
    "born": "date",
    "location": "location",
    "embedding": "vector",
}
GENRES = ["comedy", "drama", "horror", "western", "musical", "crime"]
VECTOR_WIDTH = 70
_WORDS = ["dog", "wolf", "canine", "hunting", "sailboat", "boat", "river", "stone", "tree", "fig"]


def make_table(rows, kinds=KINDS):
    """Builds `EntityFeatures` from dictionaries, in which an absent key is a missing value."""
    columns = []
    for name, kind in kinds.items():
        if kind in ("number", "date", "location", "vector"):
            missing = np.full({"location": 2, "vector": VECTOR_WIDTH}.get(kind, ()), np.nan)
            values = np.array([row.get(name, missing) for row in rows], float)
        else:
            missing = "" if kind in ("name", "text") else ()
            values = np.fromiter((row.get(name, missing) for row in rows), object)
        columns.append(FeatureColumn(name, kind, values))
    return EntityFeatures(tuple(columns))


def make_random_rows(count, seed=0):
    """Draws rows with a column of each of `KINDS`, and a fifth of the cells missing."""
    rng, rows = np.random.default_rng(seed), []
    basis = np.random.default_rng(0).normal(size=(5, VECTOR_WIDTH))
    for _ in range(count):
        row = {
            "name": " ".join(rng.choice(_WORDS, rng.integers(1, 3))),
            "summary": " ".join(rng.choice(_WORDS, rng.integers(1, 7))),
            "notes": " ".join(rng.choice(_WORDS, 2)),
            "region": (str(rng.choice(["north", "south", "east"])),),
            "tags": tuple(rng.choice(list("abcde"), rng.integers(1, 4), replace=False).tolist()),
            "weight": rng.lognormal(),
            "born": float(rng.integers(1990, 1995)),
            "location": rng.uniform([-80, -180], [80, 180]),
            "embedding": rng.normal(size=5) @ basis,
        }
        rows.append({key: value for key, value in row.items() if rng.random() > 0.2})
    return rows


def train_films_run(path):
    """User `i` likes films of the genre `i % 6`, which is also that of film `i`."""
    rng = np.random.default_rng(0)
    facts = [
        (f"user {user}", "likes", f"film {6 * film + user % 6}")
        for user in range(240)
        for film in rng.choice(60, 8, replace=False)
    ]
    rows = [
        {"label": f"film {i}", "name": f"{GENRES[i % 6]} story {i}", "genre": GENRES[i % 6]}
        | {"year": int(rng.integers(1950, 2020))}
        for i in range(360)
    ]
    settings = {"epochs": 20, "self_training": False, "refit": False, "progress": False}
    tfkge.fit(facts, entity_features=rows, valid_fraction=0.2, run_dir=path, **settings)
