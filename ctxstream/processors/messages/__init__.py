"""The message that processors work on, and exchanges of messages."""
