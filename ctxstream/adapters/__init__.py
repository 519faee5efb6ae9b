"""Managed context for agent frameworks: `langchain`, `openai_agents` and `pydantic_ai`, each with an extra of its own.

One model call passes through, in order: the framework's file, `manager` (settings), `syncing` (which messages are new),
the client or `in_process`, and `restoring` (from the request back to the framework's messages).
"""
