"""Starts tdebug on another machine, through the user's own ssh, and explains why it could not."""

import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress

from tdebug.protocol import tunnel, wire
from tdebug.protocol.options import Refusal
from tdebug.version import __version__

START_SECONDS = 20
PROMPT_SECONDS = 300
SILENCE_SECONDS = 15
# Strict, because a ProxyCommand or Match exec in the user's config hands the name to a shell.
_NAME = re.compile(r"(\w[\w.+-]*@)*[\w:][\w.:+-]*", re.ASCII)


class NeedsPrompt(Refusal):
    """ssh might succeed if it could ask for a password, or about a host's key."""


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise Refusal(f"{name!r} is not a host's name; write HOST or USER@HOST, and put the rest in ~/.ssh/config")


def _command(host: str, prompt: bool) -> list[str]:
    # ssh activates no environment, but the nodes of a cluster usually share this one's folder.
    path = f'PATH={shlex.quote(os.path.dirname(sys.executable))}:"$PATH:$HOME/.local/bin"'
    script = f"{path}; tdebug --version && exec tdebug {tunnel.FLAG}"
    # The config may be meant for logging in, with a terminal, a command and forwarded ports.
    options = ["-T", "-o", "RemoteCommand=none", "-o", "ClearAllForwardings=yes"]
    # With a prompt it shares our terminal, where Ctrl-C means to pause the program.
    ssh = ["sh", "-c", 'trap "" INT; exec ssh "$@"', "sh"] if prompt else ["ssh", "-o", "BatchMode=yes"]
    return [*ssh, *options, "--", host, f"sh -c {shlex.quote(script)}"]


class Link:
    """One ssh process, with tdebug at its other end."""

    def __init__(self, host: str, prompt: bool = False) -> None:
        check_name(host)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as the process.
        ours, theirs = socket.socketpair()
        self.channel = wire.Channel(ours, tunnel.Listing | tunnel.Packet | tunnel.Close | tunnel.Beat, wire.REPLY_LIMIT)
        try:
            with theirs:
                self._process = subprocess.Popen(
                    _command(host, prompt),
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=self._errors,
                    start_new_session=not prompt,
                )
        except OSError as error:
            self.channel.close()
            self._errors.close()
            raise Refusal(f"cannot run ssh, which --host needs: {error.strerror}") from None
        ours.settimeout(PROMPT_SECONDS if prompt else START_SECONDS)
        try:
            self.listing = self._greet(host)
        except (Refusal, KeyboardInterrupt):
            self.close()
            raise
        ours.settimeout(SILENCE_SECONDS)

    def _greet(self, host: str) -> tunnel.Listing:
        version = self._read_version()
        if version and version != __version__:
            raise Refusal(f"{host} has tdebug {version}, and this is {__version__}; install the same version on both")
        if version and isinstance(listing := self.channel.receive(), tunnel.Listing):
            return listing
        try:
            status = self._process.wait(1)
        except subprocess.TimeoutExpired:
            raise Refusal(f"cannot reach {host}: it did not answer in time") from None
        self._errors.seek(0)
        errors = self._errors.read().decode(errors="replace").strip()
        said = "; ".join(line.rstrip(".") for line in errors.splitlines()[-2:]) or f"it ended with status {status}"
        if status == 127:
            raise Refusal(f"{host} has no tdebug on the PATH that ssh gives; install it, or link it in ~/.local/bin")
        if status != 255:  # Which is ssh's own.
            raise Refusal(f"tdebug did not start on {host}: {said}")
        could_ask = "Permission denied" in errors or "verification failed" in errors
        raise (NeedsPrompt if could_ask else Refusal)(f"cannot reach {host}: {said}")

    def _read_version(self) -> str | None:
        """The shell's start-up files may print first."""
        with suppress(OSError), self.channel.socket.makefile("rb", buffering=0) as lines:
            for line in lines:
                if found := re.search(rb"tdebug (\d[\w.+!-]*)\n", line):
                    return found[1].decode()
        return None

    def close(self) -> None:
        self.channel.close()
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._process.kill()
        self._errors.close()
