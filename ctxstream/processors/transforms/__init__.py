"""Processors that change messages."""
