import pickle

import pytest

from tfkge import UserError
from tfkge.inference.options import ListLength
from tfkge.utils.errors import Message, Parameter, ParameterError


@pytest.mark.parametrize(
    ("error", "with_flags", "with_keywords"),
    [
        (ParameterError("Lower {top_k}."), "Lower --top_k.", "Lower top_k."),
        (ParameterError("{loss=bce} {dim=16}"), "--loss=bce --dim=16", "loss='bce' dim=16"),
        (ParameterError("{a=true} {b=false}"), "--a --nob", "a=True b=False"),
        (
            ParameterError("{}", Message("{}", Parameter("c", ["x", "y"]))),
            "--c=x,y",
            "c=['x', 'y']",
        ),
        (ParameterError("{!r} {:,}", "--a {b}", 1000), "'--a {b}' 1,000", "'--a {b}' 1,000"),
        (UserError("--top_k {dim} {"), "--top_k {dim} {", "--top_k {dim} {"),
    ],
)
def test_error_renders_flags_or_keywords_and_keeps_user_text(error, with_flags, with_keywords):
    error = pickle.loads(pickle.dumps(error))  # as from a process pool
    assert (error.message, str(error)) == (with_flags, with_keywords)


def test_out_of_range_setting_is_named_as_keyword():
    with pytest.raises(ValueError, match=r"^top_k must be at least 1, not 0\.$"):
        ListLength(top_k=0)
