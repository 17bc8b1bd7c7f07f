"""The names of the models, known without TensorFlow so that a typo is reported at once."""

from tfkge.utils.errors import ParameterError, make_unknown_error

# These rotate coordinates in pairs, so they need an even dimension.
_EVEN_DIMENSION = (
    "affe",
    "rotl",
    "rot2l",
    "roth",
    "refh",
    "atth",
    "rote",
    "refe",
    "atte",
    "rotate",
    "complex",
)
BUILT_IN = (
    *_EVEN_DIMENSION,
    "mure",
    "murp",
    "tucker",
    "transe",
    "distmult",
    "hole",
    "spectral_hole",
)

REGISTERED: dict[str, type] = {}  # each layer by its name, once its module is imported


def get_model_names() -> list[str]:
    """Returns those that a new run may have. "name@1" is a model as format version 1 had it."""
    return list(dict.fromkeys([*BUILT_IN, *(name for name in REGISTERED if "@" not in name)]))


def check_model(name: str, dim: int) -> None:
    if name.lower() not in get_model_names():
        raise make_unknown_error("model", name, get_model_names())
    if name.lower() in _EVEN_DIMENSION and dim % 2:
        raise ParameterError(
            "{} rotates coordinates in pairs, so {dim} must be even, not {}.", name, dim
        )
