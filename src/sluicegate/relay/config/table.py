"""What all the tables of a flow file have in common."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


def written(default: object) -> Any:
    """A default in the file's own spelling."""
    return Field(default=default, validate_default=True)


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, hide_input_in_errors=True)

    def _fill(self, **values: object) -> None:
        vars(self).update(values)
