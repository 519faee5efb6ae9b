"""The service: the context engine, run per session on Kafka."""
