"""Bring back the old messages that the current question needs."""
