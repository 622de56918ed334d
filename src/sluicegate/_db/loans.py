"""A write transaction on an SQLite file, lent to the throttles that its thread uses meanwhile.

A relay decides and claims in one commit that way. What a throttle writes under a loan is undone if
the lender rolls back. So a permit from it is good only after the commit, and must never be given
back after a failure. SQLite's own errors pass through the throttle to the lender.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .sqlite_site import Connection, Site


class Loan:
    """It runs for a `with` block. If it is `durable` after that, the commit must reach the disk."""

    def __init__(self, site: Site, db: Connection) -> None:
        self.site = site
        self.db = db
        self.durable = False

    def __enter__(self) -> Loan:
        self._outer, here.loan = here.loan, self
        return self

    def __exit__(self, *error: object) -> None:
        here.loan = self._outer


class _Here(threading.local):
    loan: Loan | None = None


here = _Here()
