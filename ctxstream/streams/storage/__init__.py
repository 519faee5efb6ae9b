"""Write a session's state to the history topic, and read it back."""
