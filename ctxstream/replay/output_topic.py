"""Write a replay's replies to a topic that no deployment uses."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import astuple, replace

from ctxstream.processors import CtxstreamError
from ctxstream.replay.plan import Sink
from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.connection import admin_client
from ctxstream.streams.kafka.errors import TopicError
from ctxstream.streams.kafka.layout import topic_specs
from ctxstream.streams.kafka.producer import open_writer
from ctxstream.streams.kafka.topics import create_topics


@asynccontextmanager
async def open_output_topic(topic: str, services: list[ServiceConfig], source: str) -> AsyncIterator[Sink]:
    """If the first service's cluster lacks the topic, it is created with the settings of `contexts`."""
    service = services[0]
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic):
        raise CtxstreamError(f"--output-topic {topic}: a topic's name is made of letters, digits, '.', '_' and '-'")
    in_use = {source, *(name for each in services for name in astuple(each.names))}
    async with admin_client(service) as admin:
        existing = await admin.list_topics()
        for name in existing:
            if name.endswith(".session-log"):  # Another deployment's, whose prefix need not be a valid one.
                in_use.update(astuple(ServiceConfig.model_construct(prefix=name.removesuffix(".session-log")).names))
        if topic in in_use:
            raise CtxstreamError(f"--output-topic {topic}: replay writes to no production topic; choose another name")
        if topic not in existing:
            if not service.kafka.create_topics:
                raise TopicError(f"there is no topic {topic}, and kafka.create_topics is off")
            specs = topic_specs(service, len((await admin.describe_cluster())["brokers"]) or 1)
            like = next(spec for spec in specs if spec.name == service.names.contexts)
            await create_topics(service, admin, [replace(like, name=topic)])
    async with open_writer(service, topic) as writer:
        yield lambda session_id, reply, headers: writer.add(session_id.encode(), reply, headers)
        await writer.flush()
