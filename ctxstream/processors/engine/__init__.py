"""Runs a pipeline, and assembles the request."""
