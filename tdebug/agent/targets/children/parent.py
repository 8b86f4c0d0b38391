"""The script's own process, to which its ranks report. It tells them what to do, and the front end that they exist."""

import threading
from collections import Counter
from pathlib import Path

from msgspec.structs import replace
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from tdebug.agent.session import Session
from tdebug.agent.targets.children import starting
from tdebug.agent.targets.children.child import JOIN_SECONDS, run_process
from tdebug.protocol import wire
from tdebug.protocol.launch import Launch


class Parent:
    def __init__(self, session: Session) -> None:
        self._session, self._server = session, session.server
        self._joined: Counter[int] = Counter()
        self._passed_on_pause = False  # The first stop is the ranks' to make, unless this process is one too.
        self._lock = threading.Lock()
        folder = session.program.folder
        (folder.path / "children").unlink(missing_ok=True)  # From before a restart.
        self._listener = folder.listen("children")
        threading.Thread(target=self._accept, name="tdebug", daemon=True).start()
        starting.follow(folder, self._is_rank, run_process)

    def is_from_rank(self, error: Exception) -> bool:
        """Whether it only passes on the failure of a rank, which has had its own stop. A crash has had none."""
        exited = isinstance(error, ProcessExitedException) and error.exit_code > 0
        return bool(self._joined) and (exited or isinstance(error, ProcessRaisedException))

    def _is_rank(self, rank: int, count: int) -> None:
        with self._lock:
            if count > 1:
                if self._passed_on_pause and self._server.status.rank is None:
                    self._session.controller.start("continue", awaits_first_stop=True)
                self._session.program.become_rank(rank)

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # The script has closed it, or has run out of descriptors. Each rank says so.
                return
            with connection:
                connection.settimeout(JOIN_SECONDS)
                channel = wire.Channel(connection, wire.Join | wire.Leave, wire.REPLY_LIMIT)
                if wire.same_user(connection) and (message := channel.receive()):
                    with self._lock:
                        if isinstance(message, wire.Leave):
                            self._session.run.of_ranks += message.findings
                        channel.send(self._admit(message) if isinstance(message, wire.Join) else message)

    def _admit(self, join: wire.Join) -> Launch:
        session, server, controller = self._session, self._server, self._session.controller
        if server.status.rank is None and controller.awaits_first_stop:
            controller.awaits_first_stop, self._passed_on_pause = False, True
        self._joined[join.rank] += 1
        script, count = session.launch.script, self._joined[join.rank]
        assert script is not None
        first_stop = count == 1 and (self._passed_on_pause or controller.awaits_first_stop)
        script = replace(script, pause=first_stop or controller.stepping)
        if script.save and count > 1:  # As when Lightning tests after it has trained.
            script.save = str(Path(script.save).with_suffix(f".{count}.tdb"))
        server.group = server.group or server.folder.id
        server.publish(children=[*server.status.children, join.id])
        return replace(
            session.launch,
            script=script,
            breakpoints=controller.breakpoints,
            displays=session.scope.displayed,
            client_expected=server.has_clients,
            group=server.group,
            shown_output=session.program.shown_output,
        )
