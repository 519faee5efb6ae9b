"""The exception tree.

CtxstreamError
├── ConfigError       settings, a pipeline or a plugin reference is wrong
├── InvalidMessage    the input is not a chat history
├── CannotFit         even the smallest request exceeds the budget
└── ProcessorError    a processor raised, timed out or returned nonsense
"""


class CtxstreamError(Exception):
    """A failure whose message is fit to show to the user as it is."""


class ConfigError(CtxstreamError):
    def __init__(self, *problems: str) -> None:
        super().__init__("; ".join(problems))
        self.problems = problems


class InvalidMessage(CtxstreamError):
    pass


class CannotFit(CtxstreamError):
    def __init__(self, needed: int, budget: int) -> None:
        super().__init__(needed, budget)
        self.needed = needed
        self.budget = budget

    def __str__(self) -> str:
        return f"the smallest request needs {self.needed} tokens, but max_context_tokens is {self.budget}"


class ProcessorError(CtxstreamError):
    def __init__(self, processor: str, reason: str) -> None:
        super().__init__(processor, reason)
        self.processor = processor
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.processor} failed: {self.reason}"
