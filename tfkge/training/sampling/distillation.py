"""Teachers score each step's candidates in the input pipeline, so that a step only reads scores."""

import functools
from collections.abc import Callable, Sequence

from tfkge.backend import compile_once, tf
from tfkge.layers.embedding_table import (
    ENTITY_TABLES,
    EmbeddingTable,
    EntityRows,
    add_candidate_axis,
)
from tfkge.models.link_model import LinkModel
from tfkge.storage import Run


def make_teacher(teachers: Sequence[Run]) -> Callable[..., tf.Tensor]:
    """Makes a function that computes the teachers' mean scores of the answers and the negatives.

    It maps `[steps, batch]` entities, relations and answers, and `[steps, 1 or batch, n]`
    negatives, to `[steps, batch, 1 + n]`.
    """
    with tf.device("CPU:0"):
        models = [teacher.build_model(held_out=True) for teacher in teachers]
    variables = [{name: table.shards[0] for name, table in x.tables.items()} for x in models]
    return functools.partial(_score_chunk, [model.get_template() for model in models], variables)


@compile_once
def _score_chunk(
    templates: list[LinkModel], variables: list[dict[str, tf.Variable]], *steps: tf.Tensor
) -> tf.Tensor:
    def score_step(step: tuple[tf.Tensor, ...]) -> tf.Tensor:
        entities, relations, answers, negatives = step
        negatives = negatives[0] if negatives.shape[0] == 1 else negatives
        scores = []
        for model, tables in zip(templates, variables, strict=True):
            heads, tails, negative_tails = (
                EntityRows(ids, *(EmbeddingTable([tables[x]]).gather(ids) for x in ENTITY_TABLES))
                for ids in (entities, answers, negatives)
            )
            relation_rows = tf.gather(tables["relations"], relations)
            query = model.encode_query(heads, relation_rows, tables["shared"].read_value())
            candidates = add_candidate_axis(tails), negative_tails
            scores.append(tf.concat([model.score(query, rows) for rows in candidates], axis=1))
        return tf.add_n(scores) / len(scores)

    return tf.map_fn(score_step, steps, fn_output_signature=tf.float32)
