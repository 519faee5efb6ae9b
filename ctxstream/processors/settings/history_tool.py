"""The one tool that ctxstream answers itself. Its definition never varies, so the prompt cache holds."""

from typing import Any

from ctxstream.processors.messages.exchanges import HISTORY_TOOL_NAME

__all__ = ["HISTORY_TOOL", "HISTORY_TOOL_NAME"]

HISTORY_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": HISTORY_TOOL_NAME,
        "description": "Read parts of this conversation that were shortened or removed. Give either query or id.",
        "parameters": {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "Words or an exact phrase. Returns the matching lines."},
                "id": {"type": "string", "description": "A message's id, such as #12. Returns its whole text."},
                "offset": {"type": "integer", "description": "For the next page, as the previous page gives it."},
            },
        },
    },
}
