"""A session's settings, the wording that ctxstream adds, and facts about models."""
