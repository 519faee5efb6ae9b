"""Processors that add context."""
