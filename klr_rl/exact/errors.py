"""The exceptions of the exact solvers."""


class UnboundedError(ValueError):
    """The value is infinite in some state, whose index is `state`."""

    def __init__(self, message: str, state: int = 0) -> None:
        super().__init__(message)
        self.state = state


class ConvergenceError(ValueError):
    """The solver could not meet the tolerance."""


class InvalidOutcomeError(ValueError):
    """An invalid outcome of a model, with its index so that a file reader can name the row."""

    def __init__(self, message: str, outcome: int) -> None:
        super().__init__(message)
        self.outcome = outcome
