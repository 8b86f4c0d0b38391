"""What becomes of a rank that has hung: a stop, served while its main thread is still in the collective."""

import threading

from tdebug.agent.session import Session
from tdebug.engine.control.controller import StopPoint
from tdebug.protocol.views import Finding
from tdebug.tensors import devices
from tdebug.tensors.frames import user_frame
from tdebug.tensors.threads import main_frame
from tdebug.training.ranks.hangs import HangWatch

LOCK_SECONDS = 2


class HangStop:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._watch = HangWatch(self._state, self._begin)

    def _state(self) -> tuple[str, int]:
        run = self._session.run
        state = "ended" if run.present.reason == "exit" else "paused" if run.is_stopped else "running"
        return state, run.engine.loop.step

    def _begin(self, finding: Finding) -> None:
        threading.Thread(target=self._stop, args=[finding], name="tdebug-hang", daemon=True).start()

    def _stop(self, finding: Finding) -> None:
        session, engine, options = self._session, self._session.run.engine, self._session.launch.script
        assert options is not None
        session.run.findings.report(finding, finding.step)
        attended = session.server.has_clients or session.program.supervised or session.launch.wait
        # The main thread has the lock if it was one of tdebug's own reads that queued behind the collective.
        if (attended or options.save_on_fault) and engine.lock.acquire(timeout=LOCK_SECONDS):
            try:
                with devices.blocked("is held up by a collective"):
                    engine.pause(
                        StopPoint("fault", engine.last_event(), finding=finding, frame=user_frame(main_frame()))
                    )
            finally:
                engine.lock.release()
        elif not session.server.has_clients:
            self._watch.fail_together()
            session.program.end(1)
