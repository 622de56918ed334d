"""Where messages go: a URL or a mailbox."""

from ...clock import Clock
from ..config import Flow
from ..insulation.executor import Executor
from .base import Confirm, Destination, Lapsed, Parcel, Result
from .email.destination import EmailDestination
from .http.destination import HttpDestination
from .refresh_token import Vault

__all__ = ["Confirm", "Destination", "Lapsed", "Parcel", "Result", "open_destination"]


def open_destination(
    flow: Flow, executor: Executor, clock: Clock, vault: Vault | None = None
) -> Destination:
    """Nothing is connected until the first delivery, so this needs no event loop."""
    if flow.http:
        return HttpDestination(flow, flow.http, executor, clock, vault)
    assert flow.email
    return EmailDestination(flow, flow.email, executor, clock, vault)
