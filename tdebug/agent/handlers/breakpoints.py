"""What stops the program. These are urgent: they run on the client's thread, perhaps while the program does."""

from tdebug.agent.handlers.context import Context, handles
from tdebug.agent.views.lookup import check_pattern
from tdebug.protocol import requests
from tdebug.protocol.views import Breakpoint


@handles
def add_breakpoint(request: requests.AddBreakpoint, context: Context) -> Breakpoint:
    request.breakpoint.note = check_pattern(context.run, request.breakpoint.pattern, strict=False)
    added = context.run.controller.add(request.breakpoint)
    context.run.changed()
    return added


@handles
def change_breakpoints(request: requests.ChangeBreakpoints, context: Context) -> None:
    context.run.controller.change(request)
    context.run.changed()


@handles
def catch(request: requests.Catch, context: Context) -> bool:
    run = context.run
    if request.on is not None:
        run.launch.set_catch(request.kind, request.on)
        run.engine.settings.stop_at_exceptions = run.launch.stops_at("exception")
        if request.on:
            run.watch()
    return run.launch.stops_at(request.kind) and run.engine.settings.watch
