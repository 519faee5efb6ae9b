"""The base classes of processors, and what a processor is given."""
