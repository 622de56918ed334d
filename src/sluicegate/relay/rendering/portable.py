"""Compiled templates on their way to a worker process."""

import pickle
from functools import lru_cache
from typing import Any


class Portable:
    """Reaches a worker process as its `arguments`, and is compiled there once."""

    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _compiled, (type(self), pickle.dumps(self.arguments))


@lru_cache(maxsize=256)
def _compiled(kind: type[Any], arguments: bytes) -> Any:
    return kind(*pickle.loads(arguments))
