"""How a session's state is written to the history topic and read back."""
