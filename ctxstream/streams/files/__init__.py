"""Read turns, conversations and histories from files as people have them."""

from ctxstream.streams.files.conversations import Conversation, FileTurn
from ctxstream.streams.files.histories import History, read_histories
from ctxstream.streams.files.recorded import Recorded
from ctxstream.streams.files.turns import read_traffic, read_turns

__all__ = ["Conversation", "FileTurn", "History", "Recorded", "read_histories", "read_traffic", "read_turns"]
