"""Starting a worker, and changing its configuration while it runs."""

import signal
import stat

import pytest

from ctxstream.processors.errors import CtxstreamError
from ctxstream.streams import worker as package
from ctxstream.streams.worker.store import claim_data_dir
from tests.streams.worker.backend import last_words, metric, texts
from tests.support.waiting import wait_until


def test_other_versions_of_faust_or_aiokafka_are_refused(monkeypatch):
    package.require_proven_versions()
    monkeypatch.setattr(package, "version", lambda name: "0.15.0" if name == "aiokafka" else "0.15.3")
    with pytest.raises(CtxstreamError, match=r"aiokafka 0\.15\.0 is installed.*aiokafka==0\.14\.0"):
        package.require_proven_versions()


def test_two_workers_cannot_share_a_data_directory(tmp_path):
    with claim_data_dir(tmp_path, "ctx"), pytest.raises(CtxstreamError, match="in use by another worker"):
        claim_data_dir(tmp_path, "ctx").__enter__()


def test_a_data_directory_that_cannot_be_made_is_one_line(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CtxstreamError, match="as the data directory"):
        claim_data_dir(tmp_path / "file" / "below", "ctx").__enter__()


def test_by_default_each_worker_gets_a_private_directory_and_a_restart_gets_it_back(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with claim_data_dir(None, "ctx") as first, claim_data_dir(None, "ctx") as second:
        assert first != second
        assert stat.S_IMODE(first.stat().st_mode) == 0o700
    with claim_data_dir(None, "ctx") as again:
        assert again == first


@pytest.mark.kafka
@pytest.mark.slow
def test_several_workers_run_on_one_machine_with_no_options(backend, commands, tmp_path):
    workers = [commands.start("process", env={"XDG_CACHE_HOME": str(tmp_path)}) for _ in range(2)]
    for partition in (0, 1):
        wait_until(lambda p=partition: any(f'"partitions": [{p}]' in worker.output() for worker in workers))
    backend.send_backlog(10, range(1))
    backend.await_answers(10)
    assert [worker.stop() for worker in workers] == [0, 0]


@pytest.mark.kafka
@pytest.mark.slow
def test_a_group_that_another_consumer_holds_is_refused(backend, commands):
    squatter = backend.consumer(backend.names.process_group)
    squatter.subscribe([backend.names.turns])
    wait_until(lambda: squatter.poll(0.1) or squatter.assignment())
    assert "another kind of consumer" in last_words(commands.worker("process", ready=False))
    squatter.close()


@pytest.mark.kafka
def test_a_changed_file_is_applied_and_a_bad_one_refused(backend, commands, tmp_path):
    config = tmp_path / "ctxstream.toml"
    config.write_text('system_prompt = "Be brief."')
    worker = commands.worker("process", "--config", config)
    first = backend.ask("s", "one")

    config.write_text('system_prompt = "Be kind."')
    worker.send_signal(signal.SIGHUP)
    wait_until(lambda: "configuration reloaded" in worker.output())
    second = backend.ask("s", "two")
    assert (texts(first)[0], texts(second)) == ("Be brief.", ["Be kind.", "one", "two"])
    assert first["config"] != second["config"]

    config.write_text('pipelines.default.processors = ["no.such:Plugin"]')
    wait_until(lambda: "configuration refused" in worker.output())
    assert backend.ask("s", "three")["config"] == second["config"]
    assert metric(worker, "rebalances_total") == 1
