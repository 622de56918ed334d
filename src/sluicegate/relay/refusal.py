"""How the relay says no to a sender."""


class Refusal(Exception):
    """A request that is not taken in. `detail` is shown to the sender, so it holds no secret."""

    def __init__(
        self, status: int, detail: str, retry_after: float | None = None, **members: object
    ) -> None:
        super().__init__(status, detail, retry_after)
        self.status = status
        self.detail = detail
        self.retry_after = retry_after
        self.members = members  # further fields of the answer

    def about(self, subject: str) -> "Refusal":
        return Refusal(self.status, f"{subject}: {self}", self.retry_after)

    def __str__(self) -> str:
        return self.detail
