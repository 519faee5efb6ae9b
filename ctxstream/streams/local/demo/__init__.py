"""What `ctxstream demo` plays, and how it shows the result."""
