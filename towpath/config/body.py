"""The JSON body of a request to the controller."""

import json

from towpath.config.errors import ConfigError
from towpath.config.reading.json_tree import parse_json
from towpath.config.text import to_text
from towpath.config.validation import M, validate


def parse_body(model: type[M], data: bytes) -> M:
    """Numbers and booleans reach the model as text, so `env` keeps them as they were typed."""
    try:
        tree = parse_json(to_text(data))
    except UnicodeDecodeError:
        raise ConfigError("The body is not UTF-8; send it as UTF-8 JSON") from None
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"The body is not valid JSON at line {error.lineno}, column {error.colno} "
            f"({error.msg}); correct it there"
        ) from None
    return validate(model, tree)
