import itertools

import numpy as np
import pytest

import tfkge
from tfkge import UserError, predict
from tfkge.backend import tf
from tfkge.models.link_model import LinkModel
from tfkge.serving.arrays import encode_entities
from tfkge.serving.fold_in import fold_in
from tfkge.serving.inference_graph import Formulas, InferenceGraph
from tfkge.utils.model_names import get_model_names

pytestmark = pytest.mark.slow

ANNECY = [("Annecy", "in_country", "France"), ("Annecy", "in_time_zone", "Europe/Paris")]


@pytest.fixture(scope="module", params=["geo_run", "geo_export"])
def predictor(request):
    return tfkge.load(request.getfixturevalue(request.param))


def test_new_entity_has_predictions_reasons_and_neighbours(predictor):
    extended = predictor.with_facts(ANNECY)
    (answer,) = extended.predict("Annecy", "in_continent", top_k=1, explain=True)
    assert answer["tail"] == "Europe"
    assert tuple(answer["because"][0]["facts"][0]) in ANNECY
    assert extended.predict("Annecy", "in_continent", evidence=False)["tail"][0] == "Europe"
    nearest = extended.neighbours("Annecy", top_k=5)["neighbour"]
    assert (
        sum(extended.score([(x, "in_country", "France") for x in nearest])["probability"] == 1) >= 3
    )
    assert np.isfinite(extended.vectors("Annecy")).all()


def test_new_entity_is_candidate(predictor):
    answers = predictor.with_facts(ANNECY).predict(relation="in_continent", tail="Europe", top_k=20)
    assert "Annecy" in answers["head"]


def test_new_facts_are_known_and_original_predictor_is_unchanged(predictor):
    first = predictor.predict("Kenya", "borders", top_k=1)["tail"]
    extended = predictor.with_facts([*ANNECY, ("Kenya", "borders", first[0])])
    assert first[0] not in extended.predict("Kenya", "borders")["tail"]
    assert predictor.predict("Kenya", "borders", top_k=1)["tail"] == first
    assert "Annecy" not in predictor.entities.labels


def test_new_entity_is_folded_in_through_another_new_entity(predictor):
    land = [("Newland", "borders", x) for x in ("Kenya", "Uganda")]
    land.append(("Newland", "in_continent", "Africa"))
    extended = predictor.with_facts([("Newtown", "in_country", "Newland"), *land])
    assert extended.predict("Newtown", "in_continent", top_k=1)["tail"] == ["Africa"]


def test_answers_do_not_depend_on_order_or_grouping_of_facts(predictor):
    facts = [("Annecy", "in_continent", "Europe"), ("Annecy", "in_country", "France")]
    facts += [("Zed", "borders", "Kenya"), ("Alpha", "in_country", "Zed")]
    expected = predictor.with_facts(facts)
    for groups in ([[0], [1], [2], [3]], [[3, 2], [1], [0, 1]]):
        extended = predictor
        for group in groups:
            extended = extended.with_facts([facts[index] for index in group])
        new = ["Annecy", "Zed", "Alpha"]
        np.testing.assert_array_equal(extended.vectors(new), expected.vectors(new))
        queries = [(label, "in_time_zone", "?") for label in new] + [
            ("?", "in_continent", "Africa")
        ]
        assert list(extended.predict_many(queries)) == list(expected.predict_many(queries))
        assert extended.predict("Annecy", "in_time_zone")["tail"][0] == "Europe/Paris"


def test_vectors_stay_bounded_along_chain_of_new_entities(predictor):
    chain = ["Kenya", *(f"new {index}" for index in range(40))]
    facts = [(head, "in_country", tail) for tail, head in itertools.pairwise(chain)]
    norms = np.linalg.norm(predictor.with_facts(facts).vectors(chain[2:]), axis=1)
    assert norms.max() < 1.02 * np.linalg.norm(predictor.vectors(predictor.entities), axis=1).max()


@pytest.mark.parametrize(
    ("fact", "named"),
    [
        (("Annecy", "in_contry", "France"), "in_country"),
        (("Annecy", "borders", "Oz"), "no fact"),
        (("?", "in_country", "France"), "unknown part of a query"),
    ],
)
def test_invalid_new_fact_names_cause(predictor, fact, named):
    with pytest.raises(UserError, match=named):
        predictor.with_facts([fact])


def test_command_reads_new_facts_from_file(geo_export, tmp_path, capsys):
    path = tmp_path / "new.csv"
    path.write_text("".join(",".join(fact) + "\n" for fact in ANNECY))
    flags = ["--head=Annecy", "--relation=in_continent", "--top_k=1", f"--new_facts={path}"]
    predict.main([f"--model_path={geo_export}", *flags])
    assert "Annecy\tin_continent\tEurope" in capsys.readouterr().out


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", get_model_names())
def test_fold_in_scores_as_high_as_best_known_entities(name, bias):
    random, model = np.random.default_rng(0), LinkModel(name, 200, 3, 8, bias)
    for weight in model.weights:
        weight.assign(weight.numpy() + random.normal(0, 0.2, weight.shape))
    tables = {x: table.gather(tf.range(table.count)).numpy() for x, table in model.tables.items()}
    tables |= encode_entities(tables.pop("entities"), tables.pop("biases"), "none")
    tensors = {x: tf.constant(values) for x, values in tables.items() if values.size}
    stored = InferenceGraph(Formulas.from_architecture(model.architecture), tensors)
    relations, neighbours = tf.constant([0, 4, 1, 0]), tf.constant([5, 9, 20, -1])
    extended = stored.with_entity(fold_in(stored, relations, neighbours), None)
    scores = extended.score(neighbours[:3], (relations[:3] + 3) % 6, tf.range(201)).numpy().mean(0)
    assert np.percentile(scores[:-1], 75) < scores[-1] < scores[:-1].max() + scores[:-1].std()
