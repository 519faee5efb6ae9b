"""What travels on the topics, one module for each kind of record."""
