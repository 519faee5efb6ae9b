"""The exceptions. Each is a `CtxstreamError`."""


class CtxstreamError(Exception):
    """A failure whose message is fit to show to the user as it is."""


class ConfigError(CtxstreamError):
    """Settings, a pipeline or a plugin reference is wrong. `problems` has a line for each fault."""

    def __init__(self, *problems: str) -> None:
        super().__init__("; ".join(problems))
        self.problems = problems


class InvalidMessage(CtxstreamError):
    """The input is not a chat history."""


class CannotFit(CtxstreamError):
    """Even the smallest request exceeds the budget."""

    def __init__(self, needed: int, budget: int, set_by: str = "max_context_tokens") -> None:
        super().__init__(needed, budget, set_by)
        self.needed = needed
        self.budget = budget
        self._set_by = set_by

    def __str__(self) -> str:
        return f"the smallest request needs {self.needed} tokens, but {self._set_by} is {self.budget}"


class ProcessorError(CtxstreamError):
    """A processor raised, timed out or returned something malformed."""

    def __init__(self, processor: str, reason: str) -> None:
        super().__init__(processor, reason)
        self.processor = processor
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.processor} failed: {self.reason}"
