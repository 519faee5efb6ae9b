"""The commands `topics`, `repartition` and `accept-loss` set up and repair the topics."""

import json
import shlex
from dataclasses import asdict

import click
from aiokafka.structs import OffsetAndMetadata

from ctxstream.cli.options import KAFKA, command
from ctxstream.processors import ConfigError
from ctxstream.streams.admin import repartition as moving
from ctxstream.streams.admin.cluster import open_cluster
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.kafka.layout import ROLES, describe_limits, grants, topic_specs
from ctxstream.streams.kafka.topics import survey_topics
from ctxstream.streams.system.terminal import counted, note, table, warn


@command(*KAFKA)
@click.argument("action", type=click.Choice(["create", "verify", "print", "acls"]), required=False)
@click.option("--json", "as_json", is_flag=True, help="with print or acls: JSON in place of commands")
async def topics(config: Configuration, action: str | None, as_json: bool) -> int:
    """Create the missing topics and verify all (the default, unless kafka.create_topics is false), or only verify.

    With no broker, `print` gives the commands that create them, and `acls` those that grant each role its rights.
    """
    service = config.service
    if action == "print":
        specs = [asdict(spec) for spec in topic_specs(service)]
        print(json.dumps(specs, indent=2) if as_json else _creation_commands(service))
    elif action == "acls":
        needs = {role: [grant._asdict() for grant in grants(service, role)] for role in ROLES}
        print(json.dumps(needs, indent=2) if as_json else _acl_commands(service))
    elif as_json:
        raise ConfigError("--json goes with `topics print` or `topics acls`")
    else:
        return await _survey(service, create=action == "create" if action else service.kafka.create_topics)
    return 0


async def _survey(service: ServiceConfig, create: bool) -> int:
    report = await survey_topics(service, create)
    states = dict.fromkeys(report.partitions, "exists") | dict.fromkeys(report.created, "created")
    for line in table((name, counted(count, "partition"), states[name]) for name, count in report.partitions.items()):
        print(line)
    failures = [*report.problems, *report.risks]
    warn(*(f"warning: {warning}" for warning in report.warnings), *failures)
    if report.warnings or service.kafka.model_fields_set & {"max_message_bytes", "topic_settings"}:
        note(*describe_limits(service.names, report.configs))
    return 1 if failures else 0


def _creation_commands(service: ServiceConfig) -> str:
    commands = []
    for spec in topic_specs(service):
        lines = [
            f"kafka-topics.sh --bootstrap-server {shlex.quote(service.brokers)} --create --topic {spec.name}",
            f"--partitions {spec.partitions} --replication-factor {spec.replication_factor}",
            *(f"--config {shlex.quote(f'{key}={value}')}" for key, value in spec.configs.items()),
        ]
        commands.append(" \\\n  ".join(lines))
    return "\n\n".join(commands)


def _acl_commands(service: ServiceConfig) -> str:
    start = f"kafka-acls.sh --bootstrap-server {shlex.quote(service.brokers)} --add"
    lines = []
    for role, description in ROLES.items():
        lines += ["", f"# {description}"]
        for grant in grants(service, role):
            operations = " ".join(f"--operation {operation}" for operation in grant.operations)
            lines.append(f"{start} --allow-principal User:ctxstream-{role} --{grant.kind} {grant.name} {operations}")
    return "\n".join(lines[1:])


@command(*KAFKA)
@click.option("--partitions", metavar="N", type=click.IntRange(1, 10_000), required=True, help="the new, larger count")
async def repartition(config: Configuration, partitions: int) -> None:
    """Move all sessions to a larger number of partitions.

    Stop the workers first; backends may go on writing. If it is interrupted, run it again.
    """
    moved = await moving.repartition(config.service, partitions)
    print(f"The sessions {'now' if moved else 'already'} have {counted(partitions, 'partition')}.")
    print(f"If the workers' configuration sets kafka.partitions, make that {partitions}. Then start them.")


@command(*KAFKA)
@click.option("--dry-run", is_flag=True, help="only say what was lost")
async def accept_loss(config: Configuration, dry_run: bool) -> None:
    """Let the workers go on after Kafka has deleted turns that they had not read. Stop the `process` workers first."""
    total = 0
    async with open_cluster(config.service) as cluster:
        if not dry_run:
            await cluster.require_stopped("process")
        for topic in (cluster.names.turns, cluster.names.session_log):
            lost = await cluster.lost(topic)
            for partition, gap in sorted(lost.items()):
                print(f"{topic}, partition {partition}: offsets {gap[0]} to {gap[-1]} were deleted unread")
                total += len(gap)
            if lost and not dry_run:
                notes = {partition: commit.metadata for partition, commit in (await cluster.committed(topic)).items()}
                moved = {number: OffsetAndMetadata(gap.stop, notes.get(number, "")) for number, gap in lost.items()}
                await cluster.commit(topic, moved)
    if not total:
        print("Nothing was lost.")
    elif not dry_run:
        print(f"Accepted the loss of {counted(total, 'record')}. Start the workers.")
        note("Have backends replace the sessions that had turns in that time, and repeat any `forget` from it.")
