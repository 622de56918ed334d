"""How much memory may go to what is built from one document."""

from ...refusal import Refusal

LEAST = 64 * 2**20
TIMES_THE_SIZE = 6


def room_for(size: int, max_body: int = 0) -> int:
    """In bytes. A flow that takes larger bodies has agreed to spend as much."""
    return max(TIMES_THE_SIZE * size, max_body, LEAST)


def room_for_values(size: int, max_body: int) -> int:
    """For JSON that a template changes or collects. Records of short numbers take ten times."""
    return room_for(2 * size, max_body)


def no_room(cause: str, room: int, way_out: str) -> Refusal:
    return Refusal(
        422,
        f"{cause} would take over {room // 2**20:,} MiB of memory. You can raise max_body to the "
        f"memory that it may take, send the body in smaller pieces, or {way_out}.",
    )
