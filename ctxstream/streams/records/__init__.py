"""These modules declare the records that travel on the topics."""
