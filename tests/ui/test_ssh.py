"""Through a real sshd, on loopback, with throw-away keys."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess

import pytest

from tdebug.supervisor import registry
from tests.support import TDEBUG, eventually, processes, require, write
from tests.terminal import Terminal


@pytest.fixture
def ssh(tmp_path):
    sshd = shutil.which("sshd", path=os.environ["PATH"] + ":/usr/sbin")
    require(sshd and shutil.which("ssh"), "openssh-server is not installed")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {tmp_path}/host
        AuthorizedKeysFile {tmp_path}/user.pub
        PidFile none
        StrictModes no
        PasswordAuthentication no
    """
    command = [sshd, "-D", "-e", "-f", write(tmp_path / "config", settings)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env={}) as server:
        assert b"listening" in server.stderr.readline()
        (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
        client = ["ssh", "-tt", "-F", os.devnull, "-p", str(port), "-i", str(tmp_path / "user"), "-o", "BatchMode=yes"]
        client += ["-o", f"UserKnownHostsFile={tmp_path}/known", f"{getpass.getuser()}@127.0.0.1"]
        kept = [f"{name}={os.environ[name]}" for name in ("TDEBUG_DIR", "XDG_STATE_HOME")]
        yield lambda *words: Terminal(shlex.join(["env", "LANG=C.UTF-8", *kept, *TDEBUG, *words]), program=client)
        server.terminate()


def test_a_killed_connection_is_returned_to(ssh):
    with ssh("demo", "cnn") as terminal:
        terminal.see("paused before ShapeNet").press(" ", "2").see("after stem", "8 tiles", "▀")
        terminal.command("print('said', 'before')", "print(").command("break head", "● 1").process.kill()
    eventually(lambda: len(processes()) == 2)  # The program and its supervisor.
    assert [entry.state for entry in registry.alive()] == ["paused"]
    with ssh("attach") as terminal:
        terminal.see("after stem").press("6").see("said before")
        terminal.press(":", "up").see(": break head").leave_prompt()
        terminal.press("backspace").see("before stem", "history").press("c").see("after head", "breakpoint 1")
        assert terminal.press("q").ends() == 0
    eventually(lambda: not processes())
