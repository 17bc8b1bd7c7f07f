"""Tokenization, the vocabulary and the dense block."""

import zlib

import numpy as np
import pytest
from features.feature_tables import make_table
from scipy.stats import rankdata

from tfkge.features.index import MAX_POSTINGS, build_feature_index
from tfkge.features.preprocessing import prepare_raw_input, preprocess
from tfkge.features.tokenization import split_words

_TEXT_KINDS = {"name": "name", "summary": "text"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Hunting_DOGS, gas; ﬁ２", ["hunting", "dog", "gas", "fi2"]),
        ("北京市 and東京", ["北", "京", "市", "and", "東", "京"]),
        ("हिन्दी भाषा", ["हिन्दी", "भाषा"]),
        (" -- ", []),
    ],
)
def test_split_words(text, expected):
    assert split_words(text) == expected


def test_raw_input_follows_the_documented_hashes():
    table = make_table([{"name": "Red setters"}], {"name": "name"})
    (terms,), values = prepare_raw_input(preprocess(table).schema, table)
    red, setter, sett, tter = (
        zlib.crc32(word) % 2**31 for word in (b"red", b"setter", b"sett", b"tter")
    )
    bigram = (red * 16777619 + setter) % 2**31
    assert terms[:9].tolist() == [bigram, red, bigram, -1, -1, setter, -1, -1, -1]
    assert terms[49:54].tolist() == [red, red, sett, tter, -1]
    assert values.shape == (1, 0)


@pytest.mark.parametrize(
    ("name", "summary", "is_mentioned"),
    [
        ("hunting dog", "one of the Hunting Dogs", True),
        ("hunting dog", "a dog for hunting", False),
        ("北京市", "位于北京市的大学", True),
    ],
)
def test_text_contains_the_term_of_a_mentioned_name(name, summary, is_mentioned):
    table = preprocess(make_table([{"name": name}, {"summary": summary}], _TEXT_KINDS))
    names, *_, texts = table.bags
    assert (names.terms[0] in texts.terms) == is_mentioned


def test_quantiles_approximate_mid_ranks():
    values = np.concatenate([np.zeros(300), np.random.default_rng(0).lognormal(0, 3, 700)])
    rows = [{"weight": value} for value in values] + [{}]
    dense = preprocess(make_table(rows, {"weight": "number"})).dense
    np.testing.assert_allclose((dense[:-1, 0] + 1) / 2, rankdata(values) / 1000, atol=0.035)
    assert dense[:-1, 1].all() and not dense[-1].any()


def test_postings_of_a_frequent_name_are_capped():
    rows = [{"name": "item", "summary": "the thing"}] * 500 + [{"summary": "the item"}] * 500
    arrays = build_feature_index(preprocess(make_table(rows, _TEXT_KINDS)))
    assert len(arrays["feature_postings"]) == 1 + 2 * MAX_POSTINGS
    assert arrays["feature_counts"][-1].tolist() == [0, 0, 0, 1]  # "the" is a stop word
