"""What is kept of a session between turns: its history and its memory."""
