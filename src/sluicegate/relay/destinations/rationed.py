"""A destination whose deliveries keep to their flow's share of the connections."""

from __future__ import annotations

from ..insulation.rations import Ration, Share
from .base import Confirm, Destination, Parcel, Result


class Rationed:
    def __init__(self, destination: Destination, share: Share) -> None:
        self._destination = destination
        self._share = share

    async def deliver(self, parcel: Parcel, confirm: Confirm) -> Result:
        async with Ration(self._share):
            return await self._destination.deliver(parcel, confirm)

    async def close(self) -> None:
        await self._destination.close()
