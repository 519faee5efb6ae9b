"""A session is a function of its log. The Faust agent, replay and the fault verifier all drive it the same way:

row, outputs = await step(session, offset, event, config)
session.apply(row, outputs.obsolete)
"""

from ctxstream.streams.session.outputs import Outputs
from ctxstream.streams.session.state import Session
from ctxstream.streams.session.step import charge, explain, step

__all__ = ["Outputs", "Session", "charge", "explain", "step"]
