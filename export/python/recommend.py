"""Recommends with explanations, for a new or a known person, from an export and LiteRT alone.

pip install ai-edge-litert
python export/python/recommend.py likes.tflite likes hiking camping chess
python export/python/recommend.py likes.tflite likes --to "person 7"
python export/python/recommend.py likes.tflite likes --feature age=30 --feature city=Leeds
"""

import argparse
import collections
import json
import zipfile

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from entity_features import prepare_features

TAILS, NO_ID, MAX_NEW_FACTS = 0, -1, 128

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("path", help="a .tflite export")
parser.add_argument("relation")
parser.add_argument("liked", nargs="*", help="a new person's known tails for that relation")
parser.add_argument("--to", help="an entity in the model's vocabulary, instead of a new person")
parser.add_argument("--feature", action="append", default=[], help="a new person's COLUMN=VALUE")
parser.add_argument("--count", type=int, default=5, help="how many answers, up to 200")
args = parser.parse_args()
path, relation, liked, person = args.path, args.relation, args.liked, args.to


def read_json(member):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(member))


def read_vocabulary(member):
    """Returns each id's display name, and the id of each label and each unambiguous name."""
    vocabulary = read_json(member)
    labels = vocabulary["labels"]
    pairs = list(zip(vocabulary.get("names") or labels, labels, strict=True))
    counts = collections.Counter(name for name, _ in pairs)
    names = [x if x and counts[x] == 1 else f"{x} [{label}]" if x else label for x, label in pairs]
    return names, {text: id for texts in (names, labels) for id, text in enumerate(texts)}


entities, entity_ids = read_vocabulary("entities.json")
relations, relation_ids = read_vocabulary("relations.json")

if bool(liked or args.feature) == bool(person) or len(liked) > MAX_NEW_FACTS:
    parser.error(f"pass either --to, or features or up to {MAX_NEW_FACTS} liked entities")
if unknown := ({relation} - {*relation_ids}) | ({*([person] if person else liked)} - {*entity_ids}):
    parser.error(f"no label or unique name in the model: {', '.join(sorted(unknown))}")

signature = "suggest"
inputs = {"entities": np.array([entity_ids[person] if person else NO_ID], np.int32)}
if args.feature:
    schema, cells = read_json("tfkge.json")["description"].get("features", []), {}
    for column, _, value in (text.partition("=") for text in args.feature):
        cells.setdefault(column, []).append(value)
    try:
        signature, inputs = "suggest_from_features", prepare_features(schema, cells)
    except ValueError as error:
        parser.error(f"--feature: {error}")

new_facts = np.full((MAX_NEW_FACTS, 3), NO_ID, np.int32)
for row, item in enumerate(liked):
    new_facts[row] = relation_ids[relation], TAILS, entity_ids[item]

suggest = Interpreter(path).get_signature_runner(signature)
outputs = suggest(
    **inputs,
    relations=np.array([relation_ids[relation]], np.int32),
    directions=np.array([TAILS], np.int32),
    new_facts=new_facts,
    include_known=np.array([0], np.int32),  # exclude what the person likes already
    ranks=np.arange(args.count, dtype=np.int32),
)

entities.append("you")  # in an explanation, the new entity's id is len(entities)


def format_fact(fact, bystander=NO_ID):
    head, tail = ("X" if id == bystander else entities[id] for id in fact[::2])
    return f"({head}, {relations[fact[1]]}, {tail})"


def format_explanation(rank, answer):
    """Formats the first reason for the `answer` at `rank`. Needs an export with facts."""
    if "because" not in outputs or not outputs["confidences"][rank, 0]:
        return ""
    facts = [fact for fact in outputs["because"][rank, 0] if fact[0] != NO_ID]
    path_count = outputs["path_counts"][rank, 0] if "path_counts" in outputs else 1
    if len(facts) == 3 and path_count > 1:  # a group of paths, through people who are not named
        own, middle, last = facts
        bystander = last[0] if last[2] == answer else last[2]
        bound = "at least " if outputs["truncated"][rank, 0] else ""
        return (
            f"{format_fact(own)}, and for {bound}{path_count:,} of the "
            f"{outputs['set_sizes'][rank, 0]:,} X where {format_fact(middle, bystander)}, "
            f"{format_fact(last, bystander)}"
        )
    confidence, case_count = outputs["confidences"][rank, 0], outputs["cases"][rank, 0]
    return f"{', '.join(map(format_fact, facts))}; held in {confidence:.0%} of {case_count:,} cases"


for rank, answer in enumerate(outputs["ids"][0]):
    if answer != NO_ID:
        probability = (
            f"{outputs['probabilities'][0, rank]:.1%}" if "probabilities" in outputs else ""
        )
        print(entities[answer], probability, format_explanation(rank, answer), sep="\t")
