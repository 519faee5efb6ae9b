"""`ctxstream topics`."""

import asyncio
import json
import shlex
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from ctxstream.processors.errors import ConfigError
from ctxstream.streams.cli.options import add_kafka_options
from ctxstream.streams.config import Configuration, ServiceConfig
from ctxstream.streams.kafka.access import ROLES, grants
from ctxstream.streams.kafka.layout import topic_specs
from ctxstream.streams.kafka.topics import survey_topics


def configure(parser: ArgumentParser) -> None:
    add_kafka_options(parser)
    parser.add_argument(
        "action",
        nargs="?",
        choices=("create", "verify", "print", "acls"),
        help="create what is missing and verify (the default, unless kafka.create_topics is false); only verify; "
        "or, with no broker, print the commands that create the topics or each role's ACLs",
    )
    parser.add_argument("--json", action="store_true", help="with print or acls: JSON in place of commands")


def run(arguments: Namespace, config: Configuration) -> int:
    service = config.service
    action = arguments.action or ("create" if service.kafka.create_topics else "verify")
    if action in ("create", "verify"):
        if arguments.json:
            raise ConfigError("--json goes with `topics print` or `topics acls`")
        return _survey(service, create=action == "create")
    if action == "print":
        specs = [asdict(spec) for spec in topic_specs(service)]
        print(json.dumps(specs, indent=2) if arguments.json else _creation_commands(service))
    else:
        needs = {role: [grant._asdict() for grant in grants(service, role)] for role in ROLES}
        print(json.dumps(needs, indent=2) if arguments.json else _acl_commands(service))
    return 0


def _survey(service: ServiceConfig, create: bool) -> int:
    report = asyncio.run(survey_topics(service, create))
    width = max(map(len, report.partitions), default=0)
    for topic, count in report.partitions.items():
        state = "created" if topic in report.created else "exists"
        print(f"{topic:<{width}}  {count} partition{'s' * (count != 1)}  {state}")
    for warning in report.findings.warnings:
        print(f"ctxstream: warning: {warning}", file=sys.stderr)
    for problem in report.findings.problems:
        print(f"ctxstream: {problem}", file=sys.stderr)
    return 1 if report.findings.problems else 0


def _creation_commands(service: ServiceConfig) -> str:
    commands = []
    for spec in topic_specs(service):
        lines = [
            f"kafka-topics.sh --bootstrap-server {shlex.quote(service.brokers)} --create --topic {spec.name}",
            f"--partitions {spec.partitions} --replication-factor {spec.replication_factor}",
            *(f"--config {key}={value}" for key, value in spec.configs.items()),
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
