"""How long a token has lately taken, to load from a tier."""

_KEPT = 0.95


class Rate:
    def __init__(self, trusted_tokens: float) -> None:
        self._trusted_tokens = trusted_tokens
        self._tokens = self._seconds = 0.0

    def add(self, tokens: int, seconds: float) -> None:
        if self._tokens > 4 * self._trusted_tokens:
            self.age()
        self._tokens += tokens
        self._seconds += seconds

    def age(self) -> None:
        """Without news it is in the end unknown again, so a disk that was slow gets another try."""
        self._tokens *= _KEPT
        self._seconds *= _KEPT

    def seconds(self, tokens: int) -> float:
        """0 while too little has been measured."""
        if self._tokens < self._trusted_tokens:
            return 0.0
        return tokens * self._seconds / self._tokens
