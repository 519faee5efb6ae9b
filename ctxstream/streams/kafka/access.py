"""The least that each role must be allowed to do on a cluster with ACLs."""

from typing import Literal, NamedTuple

from ctxstream.streams.config import ServiceConfig
from ctxstream.streams.kafka.names import Names

ROLES = {
    "backend": "A chat backend, `send` and `tail`",
    "process": "`ctxstream process`",
    "summarize": "`ctxstream summarize`",
    "operator": "`topics`, `check`, `inspect`, `replay --topic`, `dead-letters`, `sessions` and `forget`",
    "repartition": "`ctxstream repartition`",
}


class Grant(NamedTuple):
    """The operations that a role needs on one topic or group."""

    kind: Literal["topic", "group"]
    name: str
    operations: tuple[str, ...]
    """`Read` and `Write` each imply `Describe`."""


def grants(service: ServiceConfig, role: str) -> list[Grant]:
    """The least that one of `ROLES` must be allowed."""
    names = Names.of(service)
    everything = [names.turns, names.session_log, names.contexts, names.summary_requests, names.dead_letters]
    everything.append(names.history)
    if role == "repartition":
        state = [Grant("topic", topic, ("Read", "Write", "Alter")) for topic in (names.session_log, names.history)]
        groups_used = [
            Grant("group", names.process_group, ("Read",)),
            Grant("group", names.summarize_group, ("Describe",)),
        ]
        return [*state, Grant("topic", names.summary_requests, ("Alter",)), *groups_used]
    reads, writes, groups = {
        "backend": ([names.contexts], [names.turns], []),
        "process": ([names.turns, names.session_log, names.history], everything[1:], [names.process_group]),
        "summarize": ([names.summary_requests], [names.session_log, names.dead_letters], [names.summarize_group]),
        "operator": (everything, [names.turns], []),
    }[role]
    creates = role == "operator" or (role != "backend" and service.kafka.create_topics)
    found = []
    for topic in (topic for topic in everything if topic in reads or topic in writes):
        needs = {"Read": topic in reads, "Write": topic in writes, "DescribeConfigs": role != "backend"}
        operations = [name for name, needed in (needs | {"Create": creates}).items() if needed]
        found.append(Grant("topic", topic, tuple(operations)))
    if role == "operator":  # `forget --owner` waits for the workers' commits.
        found.append(Grant("group", names.process_group, ("Describe",)))
    return found + [Grant("group", group, ("Read",)) for group in groups]
