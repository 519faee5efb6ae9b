from ctxstream.replay.scores.needs import content_texts

__all__ = ["content_texts"]
