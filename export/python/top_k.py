"""Predicts (head, relation, ?) from an exported file, with LiteRT and NumPy alone.

pip install ai-edge-litert
python export/python/top_k.py runs/geo/model.tflite France borders
"""

import json
import sys
import zipfile

import numpy as np
from ai_edge_litert.interpreter import Interpreter

TAILS = 0  # the direction; 1 predicts heads

path, head, relation = sys.argv[1:]

with zipfile.ZipFile(path) as archive:
    entities = json.loads(archive.read("entities.json"))["labels"]
    relations = json.loads(archive.read("relations.json"))["labels"]

top_k = Interpreter(path).get_signature_runner("top_k")
outputs = top_k(
    entities=np.array([entities.index(head)], np.int32),
    relations=np.array([relations.index(relation)], np.int32),
    directions=np.array([TAILS], np.int32),
    k=np.array(5, np.int32),
    exclude=np.array([[entities.index(head)]], np.int32),
)

for tail, score in zip(outputs["ids"][0], outputs["scores"][0], strict=True):
    if tail >= 0:  # -1 is padding
        print(f"{head}\t{relation}\t{entities[tail]}\t{score:.3f}")
