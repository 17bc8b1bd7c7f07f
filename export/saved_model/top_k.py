"""Predicts (head, relation, ?) by label from a SavedModel, with TensorFlow alone.

python export/saved_model/top_k.py runs/geo/saved_model/1 France borders
"""

import sys

import tensorflow as tf

model_directory, head, relation = sys.argv[1:]

model = tf.saved_model.load(model_directory)
outputs = model.signatures["top_k_by_name"](
    entities=tf.constant([head]),
    relations=tf.constant([relation]),
    directions=tf.constant(["tails"]),
    k=tf.constant(5),
    exclude=tf.constant([[head]]),
)

for tail, score in zip(outputs["labels"][0].numpy(), outputs["scores"][0], strict=True):
    if tail:  # an empty label is padding
        print(f"{head}\t{relation}\t{tail.decode()}\t{score:.3f}")
