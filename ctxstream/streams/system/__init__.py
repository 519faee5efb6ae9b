"""Helpers for tasks, the terminal and files. They know nothing of sessions or Kafka."""
