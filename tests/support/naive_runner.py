"""The oracle for the engine's runner: every processor gets every message on every turn, and nothing is cached."""

from ctxstream.processors import Compactor, ProcessorError, Sequential
from ctxstream.processors.testing import make_context, run_processor


def naive_messages(processors, history, settings, now, knowledge=()):
    """The messages before compaction, in OpenAI's format, and the reason for an abort."""
    context = make_context([], settings, session_id="")
    context.state = context.state._replace(history=history, now=now, knowledge=knowledge)
    context.messages = list(context.state.messages)
    context = _run_all(processors, context)
    return [message.to_dict() for message in context.messages], context.abort_reason


def _run_all(processors, context):
    for processor in processors:
        if context.is_aborted or isinstance(processor, Compactor) or not processor.applies(context.settings):
            continue
        try:
            if isinstance(processor, Sequential):
                context = _run_all(processor.choose(context), context.clone())
            else:
                context = run_processor(processor, context)
        except ProcessorError:
            if processor.on_error != "skip":
                raise
    return context
