"""Keep a session of any length within its budget."""
