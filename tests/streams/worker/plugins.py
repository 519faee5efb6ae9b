"""Processors, and acts of sabotage that run when a worker imports them as if they were one."""

import asyncio
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

from ctxstream.processors.plugin.base import BaseProcessor, MessageTransform

ROOT = Path(__file__).parents[3]


def with_plugin(name, **options):
    """Arguments and environment for `commands.worker`."""
    steps = ["default", {"use": f"{__name__}:{name}", "options": options, "timeout": 300}]
    arguments = ("--set", f"pipelines.test.processors={json.dumps(steps)}", "--set", "pipeline=test")
    return arguments, {"PYTHONPATH": str(ROOT)}


class Gate(BaseProcessor):
    """On the message "wait", creates `<path>.reached` and holds the turn until `<path>` exists."""

    def __init__(self, path, blocking=False):
        self._path, self._blocking = Path(path), blocking

    async def process(self, context):
        if "wait" in repr(context.messages[-1]):
            self._path.with_suffix(".reached").touch()
            while not self._path.exists():
                time.sleep(0.05) if self._blocking else await asyncio.sleep(0.05)
        return context


class Crawl(MessageTransform):
    """Makes each message "wait" long work, until `<path>` exists."""

    def __init__(self, path):
        self._path = Path(path)

    def transform_message(self, message, scope):
        if message.text == "wait" and not self._path.exists():
            self._path.with_suffix(".reached").touch()
            time.sleep(0.01)
        return message


class Saboteur(BaseProcessor):
    def process(self, context):
        return context


class DropEvents(Saboteur):
    """Faust empties its queues just after the first event of each topic is put on one."""

    def __init__(self):
        from ctxstream.streams.worker.faust_adapter import Group

        deliver, struck = Group.deliver, set()

        async def deliver_and_drop(group, tp, offset, batch):
            await deliver(group, tp, offset, batch)
            if tp.topic not in struck:
                struck.add(tp.topic)
                group.app.flow_control.resume()

        Group.deliver = deliver_and_drop


class BusyAgents(Saboteur):
    """The first event of each topic waits in the queue for seconds, as it would behind another broker's."""

    def __init__(self):
        from ctxstream.streams.worker.faust_adapter import Group

        deliver, struck = Group.deliver, set()

        async def deliver_behind_another(group, tp, offset, batch):
            if tp.topic not in struck:
                struck.add(tp.topic)
                await deliver(group, tp, offset, SimpleNamespace(run=lambda: asyncio.sleep(2.5)))
            await deliver(group, tp, offset, batch)

        Group.deliver = deliver_behind_another


class Crash(Saboteur):
    """The process dies just `before` or `after` its first write to a topic."""

    def __init__(self, when, topic):
        from ctxstream.streams.worker.writer import Publisher

        publish = Publisher.publish

        async def publish_and_die(publisher, records):
            if all(name != topic for name, _ in records):
                return await publish(publisher, records)
            if when == "after":
                await publish(publisher, records)
            await asyncio.sleep(1.5)  # Time for any step that is out of order, a commit included, to go ahead.
            os._exit(9)

        Publisher.publish = publish_and_die
