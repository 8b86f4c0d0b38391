"""Commands that go back in a training run, to look or to carry on."""

from tdebug.client.command import CommandContext, CommandGroup, CommandResult
from tdebug.client.commands.moving import current_stop
from tdebug.client.connection import Connection
from tdebug.client.debuggee import Debuggee
from tdebug.client.ranks import named
from tdebug.client.syntax import Arguments, Syntax
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.timeline import Recoverable

group = CommandGroup()
ROLLBACK_SECONDS = 60  # It copies every weight.


def _step(text: str, usage: str) -> int:
    digits = text.replace(",", "").replace("_", "")
    if not (digits.isascii() and digits.isdecimal() and len(digits) < 18):
        raise Refusal(f"{usage}; timeline shows the kept steps")
    return int(digits)


@group.command(
    "rewind",
    "Look at the latest kept step at or before STEP, forward and backward; now returns. The run is untouched.",
    Syntax("STEP|now"),
    yields_to_variable=True,
)
def rewind(context: CommandContext, arguments: Arguments) -> CommandResult:
    debuggee = context.debuggee
    step = None if arguments.text == "now" else _step(arguments.text, "write rewind STEP, or rewind now")
    debuggee.move_alone(debuggee.current, requests.Rewind(step))
    return current_stop(context)


@group.command(
    "skipstep", "Drop the pending update. The optimizer's next step changes nothing.", yields_to_variable=True
)
def skipstep(context: CommandContext, _: Arguments) -> CommandResult:
    states = _states(context.debuggee)
    own = states[context.debuggee.current]
    for rank, state in states.items():
        if state.skip_obstacle:
            raise Refusal(state.skip_obstacle)
        if state.update + state.applied > own.update + own.applied:
            raise Refusal(f"rank {rank.status.rank} has already applied this update; use rollback")
    return _drop(context, own.update + own.applied, None)


@group.command(
    "rollback",
    "Carry on from the weights, buffers and optimizer state of the latest kept step at or before STEP. "
    "It drops the pending update. The script and its data go on from where they are.",
    Syntax("STEP"),
    yields_to_variable=True,
)
def rollback(context: CommandContext, arguments: Arguments) -> CommandResult:
    wanted, states = _step(arguments.text, "write rollback STEP"), _states(context.debuggee)
    step = rollback_target(list(states.values()), wanted)
    # A rank that is running may be about to begin the next update.
    update = max(state.update + (state.applied and rank.status.state != "paused") for rank, state in states.items())
    return _drop(context, update, step)


def rollback_target(states: list[Recoverable], wanted: int) -> int:
    common = sorted(set.intersection(*(set(state.obstacles) for state in states)))
    if not common:
        raise Refusal(f"no step is kept: {states[0].problem}")
    if wanted < common[0]:
        raise Refusal(f"no step at or before {wanted:,} is kept; the earliest is {common[0]:,}")
    step = max(each for each in common if each <= wanted)
    if obstacle := next(filter(None, (state.obstacles[step] for state in states)), ""):
        raise Refusal(f"cannot roll back to step {step:,}: {obstacle}")
    return step


def _states(debuggee: Debuggee) -> dict[Connection, Recoverable]:
    """Nothing is changed on any rank unless it can be on all."""
    states = {}
    for rank, reply in debuggee.ask_each(requests.ReadRecoverable()).items():
        if isinstance(reply, Refusal):
            raise Refusal(f"nothing was changed; rank {rank.status.rank}: {reply}") if debuggee.ranks[1:] else reply
        states[rank] = reply
    if (count := states[debuggee.current].ranks) > len(states):
        raise Refusal(
            f"only {len(states)} of the {count} ranks are attached, and the others would not follow; "
            "attach with a --host for each machine"
        )
    return states


def _drop(context: CommandContext, update: int, step: int | None) -> CommandResult:
    debuggee = context.debuggee
    current = debuggee.current
    debuggee.move_alone(current, requests.DropUpdate(update, step))
    others = [rank for rank in debuggee.ranks if rank is not current]
    replies = debuggee.ask_each(requests.DropUpdateLater(update, step), ranks=others, insist=True)
    paused = [rank for rank in others if rank.status.state == "paused" and replies[rank] is None]
    serials = {rank: rank.status.serial for rank in paused}
    replies |= debuggee.ask_each(requests.DropUpdate(update, step), ROLLBACK_SECONDS, paused)
    debuggee.wait_for_stops({rank: serial for rank, serial in serials.items() if replies[rank] is None})
    debuggee.select(current)
    if failed := [rank for rank, reply in replies.items() if reply]:
        raise Refusal(f"it is done on rank {current.status.rank}, but not on {named(failed)}: {replies[failed[0]]}")
    stop = current.status.stop
    result = context.message(stop.message if stop else "")
    result.moved, result.data = True, result.data | ({} if step is None else {"step": step})
    return result
