import asyncio
import os
import signal
from pathlib import Path

import pytest

from ctxstream.processors.errors import ConfigError
from ctxstream.streams.config import ConfigSources, Configuration, reload
from ctxstream.streams.observability.metrics import StreamMetrics
from tests.support.summaries import metric
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("model = ", "not valid TOML"),
        ("modle = 'x'", "did you mean model"),
        ("prefix = 'other'", "prefix: a change needs a restart"),
        ("model = 'vetoed'", "the worker says no"),
    ],
)
async def test_a_bad_file_is_refused_once_and_the_next_good_one_applied(tmp_path, monkeypatch, caplog, bad, cause):
    monkeypatch.setattr(reload, "POLL_SECONDS", 0.01)
    file, metrics, applied = tmp_path / "ctxstream.toml", StreamMetrics(), []

    def apply(config):
        if config.settings().model == "vetoed":
            raise ConfigError("the worker says no")
        applied.append(config)

    def reloads(outcome):
        return metric(metrics.render(ready=True), "config_reloads_total", outcome=outcome)

    file.write_text("model = 'first'")
    config = Configuration.load(ConfigSources(file, environ={}))
    watching = asyncio.create_task(reload.watch_config(config, apply, metrics.configured))
    for text, outcome in ((bad, "refused"), ("model = 'second'", "applied")):
        file.write_text(text)
        await asyncio.to_thread(wait_until, lambda outcome=outcome: reloads(outcome))
    watching.cancel()

    assert [config.settings().model for config in applied] == ["second"]
    assert reloads("refused") == 1
    assert cause in caplog.records[0].cause
    assert metric(metrics.render(ready=True), "config_info", digest=applied[0].digest) == 1


async def test_sighup_keeps_a_configuration_that_came_through_a_pipe(caplog):
    reading, writing = os.pipe()
    os.write(writing, b"redact = true")
    os.close(writing)
    config, applied = Configuration.load(ConfigSources(Path(f"/dev/fd/{reading}"), environ={})), []
    watching = asyncio.create_task(reload.watch_config(config, applied.append))
    await asyncio.sleep(0)

    signal.raise_signal(signal.SIGHUP)
    await asyncio.to_thread(wait_until, lambda: applied or caplog.records)
    watching.cancel()
    os.close(reading)

    assert applied == []
    assert "cannot be read again" in caplog.records[0].cause
