"""Chat messages in, model-ready requests out.

`ctxstream.processors` is the context engine, a plain library. `ctxstream.streams` runs it on Kafka.
"""
