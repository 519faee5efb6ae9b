"""Talking to Kafka, for every command and the client: connections, names, topics and plain reads."""
