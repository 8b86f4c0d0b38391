"""Machines to reach by ssh: for each, a real sshd on loopback, with throw-away keys."""

import getpass
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support import require, write


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def machines(folder, **settings):
    """Each name has its sshd's extra settings. Yields an `ssh` that knows them, and leads any other name nowhere.

    A machine lets nobody in while its file NAME.keys is missing.
    """
    sshd, ssh = shutil.which("sshd", path=os.environ["PATH"] + ":/usr/sbin"), shutil.which("ssh")
    require(sshd and ssh, "openssh-server is not installed")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    (folder / "known").write_text(f"any {(folder / 'host.pub').read_text()}")
    config = ""
    with ExitStack() as stack:
        for name, extra in settings.items():
            port = free_port()
            shutil.copy(folder / "user.pub", folder / f"{name}.keys")
            lines = f"""
                ListenAddress 127.0.0.1:{port}
                HostKey {folder}/host
                AuthorizedKeysFile {folder}/{name}.keys
                PidFile none
                StrictModes no
                PasswordAuthentication no
                KbdInteractiveAuthentication no
                {extra}
            """
            command = [sshd, "-D", "-e", "-f", write(folder / f"{name}.config", lines)]
            server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, env={}))
            stack.callback(server.terminate)
            assert b"listening" in server.stderr.readline()
            config += f"Host {name}\nHostName 127.0.0.1\nPort {port}\nProxyCommand none\n"
        config += f"Host *\nProxyCommand false\nUser {getpass.getuser()}\nIdentityFile {folder}/user\n"
        config += f"IdentityAgent none\nHostKeyAlias any\nUserKnownHostsFile {folder}/known\n"
        (folder / "bin").mkdir()
        client = write(folder / "bin/ssh", f'#!/bin/sh\nexec {ssh} -F {write(folder / "config", config)} "$@"\n')
        client.chmod(0o700)
        yield client
