"""`ctxstream topics`."""

import json
import shlex
from dataclasses import asdict

import click

from ctxstream.processors.errors import ConfigError
from ctxstream.streams.cli.options import KAFKA, command
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.kafka.access import ROLES, grants
from ctxstream.streams.kafka.layout import topic_specs
from ctxstream.streams.kafka.limits import describe_limits
from ctxstream.streams.kafka.names import Names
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
    for line in table(
        (topic, counted(count, "partition"), "created" if topic in report.created else "exists")
        for topic, count in report.partitions.items()
    ):
        print(line)
    failures = [*report.findings.problems, *report.findings.risks]
    for problem in (*(f"warning: {warning}" for warning in report.findings.warnings), *failures):
        warn(problem)
    if report.findings.warnings or service.kafka.model_fields_set & {"max_message_bytes", "topic_settings"}:
        for line in describe_limits(Names.of(service), report.configs):
            note(line)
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
