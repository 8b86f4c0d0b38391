"""A target that tdebug opens itself: a model's file, a recording, or two of them."""

from typing import NoReturn

from tdebug.agent.process.program import Program, Unwind
from tdebug.agent.session import Session
from tdebug.agent.target import Target
from tdebug.engine.control.controller import StopPoint
from tdebug.engine.engine import Settings
from tdebug.loading import forget_user_modules
from tdebug.protocol.options import LoadOptions, Refusal


class FileTarget(Target):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.session = Session(self)

    def open(self, options: LoadOptions) -> StopPoint:
        """Run or read it, and return its last stop."""
        raise NotImplementedError

    def serve(self) -> NoReturn:
        session = self.session
        while True:
            try:
                assert session.launch.options is not None
                try:
                    session.stay_at(self.open(session.launch.options))
                except Refusal as refusal:
                    session.refuse(refusal)
            except Unwind:
                session.start(Settings(session.budget))
                session.server.publish(state="loading", activity="starting again", question=None)
                forget_user_modules()
