"""What tests share: real `ctxstream` processes, and plain ways to write and read topics."""
