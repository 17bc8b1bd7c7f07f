"""Converts the upstream descriptions of the catalogue's graphs to tables of entity features."""

import csv
import io
import json
from collections.abc import Iterable

# The numeric properties of Freebase that at least 250 entities of FB15k-237 have.
_FREEBASE_COLUMNS = (
    "active_start air_date_of_first_episode area date_established date_founded date_of_birth "
    "date_of_death end_date episode_running_time founded heat height_meters initial_release_date "
    "latitude longitude number_of_episodes population_number start_date"
)
_AIRPORT_COLUMNS = {
    "entity": "code:string",
    "name": "desc:string",
    "region": "region:string",
    "runways": "runways:int",
    "longest_runway": "longest:int",
    "elevation": "elev:int",
    "country": "country:string",
    "latitude": "lat:double",
    "longitude": "lon:double",
}


def convert_wordnet(texts: str) -> bytes:
    """Splits lines of a label and "name, definition"."""
    rows = ((label, *text.partition(", ")[::2]) for label, text in _split_lines(texts))
    return _format_table([("entity", "name", "description"), *rows])


def convert_freebase(names: str, wikidata: str, numeric_triples: str) -> bytes:
    """Joins lines of a label and a name, JSON of descriptions by label, and numeric triples."""
    records, titles = json.loads(wikidata), _FREEBASE_COLUMNS.split()
    numbers = {
        (label, predicate.strip("<>").rpartition(".")[2]): value
        for label, predicate, value in _split_lines(numeric_triples)
    }
    rows = [("entity", "name", "description", *titles)]
    for label, name in _split_lines(names):
        description = " ".join((records.get(label, {}).get("description") or "").split())
        rows.append((label, name, description, *(numbers.get((label, x), "") for x in titles)))
    return _format_table(rows)


def convert_airports(nodes: str) -> bytes:
    """Selects the airports and their properties from the CSV of all nodes."""
    airports = (row for row in csv.DictReader(io.StringIO(nodes)) if row["~label"] == "airport")
    rows = ([row[title] for title in _AIRPORT_COLUMNS.values()] for row in airports)
    return _format_table([_AIRPORT_COLUMNS, *rows])


def _split_lines(text: str) -> list[list[str]]:
    return [line.rstrip("\r").split("\t") for line in text.split("\n") if line.strip()]


def _format_table(rows: Iterable[Iterable[str]]) -> bytes:
    return "".join("\t".join(row) + "\n" for row in rows).encode()
