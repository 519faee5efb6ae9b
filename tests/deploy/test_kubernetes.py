import kubernetes_validate
import pytest

from ctxstream.gateway import server
from ctxstream.gateway.state import Gateway
from ctxstream.streams.config import ConfigSources, Configuration
from ctxstream.streams.summarizer.member import DRAIN_SECONDS
from tests.support.manifests import IMAGE_ENVIRONMENT, kustomized, of_kind

WORKERS = ("ctxstream-process", "ctxstream-summarize")
GATEWAY, CONSOLE = "ctxstream-gateway", "ctxstream-console"
CUSTOM_KINDS = {"ScaledObject", "TriggerAuthentication", "PodMonitor"}


def pod_of(folder, worker):
    return (of_kind(folder, "StatefulSet") | of_kind(folder, "Deployment"))[worker]["spec"]["template"]


def configuration_in(folder, worker, tmp_path):
    """What the container would read from the image, its variables and its mounted file."""
    pod, maps = pod_of(folder, worker)["spec"], of_kind(folder, "ConfigMap")
    [container] = pod["containers"]
    environ = IMAGE_ENVIRONMENT | maps[container["envFrom"][0]["configMapRef"]["name"]]["data"]
    environ |= {variable["name"]: variable.get("value", "from-a-secret") for variable in container["env"]}
    directory, _, name = environ["CTXSTREAM_CONFIG"].rpartition("/")
    [volume] = [each for each in pod["volumes"] if each["name"] == mounts(container)[directory]]
    (tmp_path / name).write_text(maps[volume["configMap"]["name"]]["data"][name])
    return Configuration.load(ConfigSources(tmp_path / name, environ=environ))


def mounts(container):
    return {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}


@pytest.mark.slow
def test_the_built_in_kinds_match_kubernetes_schemas():
    for manifest in [*kustomized("base"), *kustomized("production")]:
        if manifest["kind"] not in CUSTOM_KINDS:
            kubernetes_validate.validate(manifest, "1.33", strict=True)


@pytest.mark.parametrize("folder", ["base", "production"])
@pytest.mark.parametrize("worker", WORKERS)
def test_probes_and_volumes_agree_with_the_configuration_that_the_worker_gets(folder, worker, tmp_path):
    service, pod = configuration_in(folder, worker, tmp_path).service, pod_of(folder, worker)["spec"]
    [container], [claim] = pod["containers"], of_kind(folder, "StatefulSet")[worker]["spec"]["volumeClaimTemplates"]

    assert container["args"] == [worker.removeprefix("ctxstream-")]
    assert container["ports"] == [{"name": "http", "containerPort": service.http_port}]
    assert service.http_host == "0.0.0.0"
    assert container["livenessProbe"]["httpGet"] == {"path": "/healthz", "port": "http"}
    assert container["readinessProbe"]["httpGet"] == {"path": "/readyz", "port": "http"}
    assert mounts(container)[str(service.data_dir)] == claim["metadata"]["name"]
    assert pod["terminationGracePeriodSeconds"] > DRAIN_SECONDS + 10
    assert pod["securityContext"]["runAsNonRoot"] and container["securityContext"]["readOnlyRootFilesystem"]


def test_the_gateway_gets_a_token_the_workers_file_and_time_to_drain(tmp_path, monkeypatch):
    config, pod = configuration_in("production", GATEWAY, tmp_path), pod_of("production", GATEWAY)["spec"]
    [container] = pod["containers"]
    for variable in container["env"]:
        if "valueFrom" in variable:
            monkeypatch.setenv(variable["name"], "from-a-secret")

    assert Gateway(config).settings.token_env and config.service.gateway.upstreams.openai
    assert config.digest == configuration_in("production", WORKERS[0], tmp_path).digest
    assert container["image"] == pod_of("production", WORKERS[0])["spec"]["containers"][0]["image"]
    assert container["ports"] == [{"name": "http", "containerPort": config.service.http_port}]
    assert pod["terminationGracePeriodSeconds"] > server.DRAIN_SECONDS + 10


def test_the_console_gets_the_gateways_token_and_the_workers_file(tmp_path):
    config = configuration_in("production", CONSOLE, tmp_path)
    [container], [gateway] = (pod_of("production", name)["spec"]["containers"] for name in (CONSOLE, GATEWAY))
    [variable], [port] = (
        config.service.gateway.token_env.values(),
        of_kind("production", "Service")[CONSOLE]["spec"]["ports"],
    )

    assert next(each for each in container["env"] if each["name"] == variable) in gateway["env"]
    assert config.digest == configuration_in("production", WORKERS[0], tmp_path).digest
    assert container["ports"] == [{"name": port["targetPort"], "containerPort": config.service.http_port}]
    assert container["args"] == ["console"] and "/tmp" in mounts(container)


@pytest.mark.parametrize("worker", [*WORKERS, GATEWAY])
def test_each_service_and_disruption_budget_selects_its_own_worker_alone(worker):
    budget = of_kind("production", "PodDisruptionBudget")[worker]["spec"]["selector"]["matchLabels"]

    for selector in (budget, of_kind("production", "Service")[worker]["spec"]["selector"]):
        labels = {name: pod_of("production", name)["metadata"]["labels"] for name in (*WORKERS, GATEWAY, CONSOLE)}
        assert [name for name in labels if selector.items() <= labels[name].items()] == [worker]


@pytest.mark.parametrize("worker", [*WORKERS, GATEWAY, CONSOLE])
def test_production_logs_in_over_tls_from_a_mounted_secret_and_creates_no_topic(worker, tmp_path):
    service = configuration_in("production", worker, tmp_path).service
    [container] = pod_of("production", worker)["spec"]["containers"]

    assert not service.kafka.create_topics
    assert mounts(container)[str(service.kafka.tls.ca_file.parent)] == "kafka"
    assert mounts(container)[str(service.kafka.sasl.password_file.parent)] == "kafka"
    has_key = service.summarizer.api_key_env in [variable["name"] for variable in container["env"]]
    assert has_key == (worker == "ctxstream-summarize")
    assert not of_kind("production", "Secret")


def test_the_autoscalers_watch_the_real_groups_and_topics(tmp_path):
    service = configuration_in("production", WORKERS[0], tmp_path).service
    names, watched = service.names, set()

    for scaler in (each["spec"] for each in of_kind("production", "ScaledObject").values()):
        worker = scaler["scaleTargetRef"]["name"]
        assert "replicas" not in of_kind("production", "StatefulSet")[worker]["spec"]
        assert scaler["maxReplicaCount"] <= service.kafka.partitions
        for trigger in scaler["triggers"]:
            assert trigger["authenticationRef"]["name"] in of_kind("production", "TriggerAuthentication")
            watched.add((worker, trigger["metadata"]["consumerGroup"], trigger["metadata"]["topic"]))

    assert watched == {
        (WORKERS[0], names.process_group, names.turns),
        (WORKERS[0], names.process_group, names.session_log),
        (WORKERS[1], names.summarize_group, names.summary_requests),
    }
