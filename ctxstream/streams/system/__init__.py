"""These helpers for tasks, the terminal, files and HTTP know nothing of sessions or Kafka."""
