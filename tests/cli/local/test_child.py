import signal
import socket
import subprocess

import psutil
import pytest

from ctxstream.cli.local.child import Child, free_port


def test_ctrl_c_while_a_child_starts_leaves_no_process(tmp_path, monkeypatch):
    popen, before = subprocess.Popen, set(psutil.Process().children())

    def start_watchdog(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        return popen(*arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", start_watchdog)
    with pytest.raises(KeyboardInterrupt):
        Child(["sleep", "5"], tmp_path / "log")
    assert set(psutil.Process().children()) <= before


def test_a_free_port_is_not_given_out_again_but_can_be_listened_on():
    ports = [free_port() for _ in range(400)]
    assert len(set(ports)) == len(ports)
    socket.create_server(("127.0.0.1", ports[0])).close()
