"""The `tdebug` command. It starts the program before it imports anything slow, so the two load side by side."""

import os
import signal
import subprocess
import sys
from argparse import Namespace
from typing import TYPE_CHECKING, NoReturn

from tdebug.cli import arguments, diff, extras, programs
from tdebug.cli.model import load_options
from tdebug.protocol import tunnel
from tdebug.protocol.folders import ProgramFolder, home
from tdebug.protocol.launch import Launch, ScriptOptions, seconds_to_wait
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Breakpoint
from tdebug.supervisor import bridge, registry, start

if TYPE_CHECKING:
    from tdebug.client.debuggee import Debuggee


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        words = sys.argv[1:] or ["--help"]
        status = bridge.serve() if words == [tunnel.FLAG] else _dispatch(*arguments.parse(words))
        sys.stdout.flush()
    except Refusal as refusal:
        extras.complain(str(refusal))
        status = 2
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    os._exit(status)  # A thread may still be waiting on a socket or the keyboard.


def _has_screen() -> bool:
    return os.isatty(0) and os.isatty(1) and os.environ.get("TERM", "dumb") not in ("dumb", "unknown")


def _dispatch(verb: str, options: Namespace) -> int:
    if verb == "completion":
        return extras.print_completion(options.shell)
    if verb == "ls":
        return programs.list_programs(options.hosts, options.json)
    if verb == "demo" and options.target is None:
        return extras.list_samples()
    if verb in ("attach", "kill"):
        return _attach(verb, options)
    if verb == "demo" and extras.is_script(script := extras.sample(options.target)):
        verb, defaults = arguments.parse([*extras.run_words(script), script])
        options = Namespace(**vars(defaults) | vars(options))
    launch = _launch(verb, options)
    in_lines = verb in ("check", "profile") or options.batch or options.json or (verb == "run" and options.check)
    screen = _has_screen() and not in_lines
    if verb == "run" and not in_lines and (not screen or "LOCAL_RANK" in os.environ):
        _run_unattended(launch, options.commands)
    launch.client_expected = True
    folder = start.start_supervised(launch, pty=screen, keep_stdin=verb == "run")
    from tdebug.client.debuggee import Debuggee

    return _front_end(verb, Debuggee([folder]), options, screen)


def _launch(verb: str, options: Namespace) -> Launch:
    launch = Launch(
        kind="model",
        target="",
        memory=options.memory,
        eager=options.eager,
        ignore=options.ignore,
        labels=options.labels,
        export=options.export,
        profile=verb == "profile",
        catch=verb not in ("check", "diff"),
        interactive=verb not in ("check", "diff"),
    )
    if verb == "run":
        launch.script = _script_options(options)
        launch.kind, launch.target = "run", launch.script.argv[0]
        wait = seconds_to_wait(options.wait)
        launch.wait = 0 if options.check or options.save_on_fault else wait
        for kind in options.catch:
            launch.set_catch(kind, True)
        return launch
    launch.target = extras.sample(options.target) if verb == "demo" else options.target
    launch.options = load_options(launch.target, options)
    if verb == "diff":
        launch.kind, launch.diff = "diff", diff.diff_options(launch.target, options)
    elif launch.target.lower().endswith(".tdb"):
        launch.kind = "saved"
    return launch


def _script_options(options: Namespace) -> ScriptOptions:
    argv = options.argv[1:] if options.argv[:1] == ["--"] else options.argv
    if not argv or not (options.module or os.path.exists(argv[0])):
        raise Refusal(f"cannot run {argv[0]}: no such file" if argv else "name a script: tdebug run train.py")
    saved = _recording_path(options.save_on_fault)
    if options.save is not None and not options.save.lower().endswith(".tdb"):
        raise Refusal(f"--save {options.save}: a recording's name must end in .tdb")
    if options.steps and not options.check:
        raise Refusal("--steps is an option of --check; to stop at a step, use: break MODULE if step == N")
    if options.watch == "off" and (options.check or options.catch):
        raise Refusal("--check and --catch need the run to be watched, so leave out --watch off")
    if options.watch == "off" and options.keep_every:
        raise Refusal("--keep-every needs the run to be watched, so leave out --watch off")
    if options.check and options.commands:
        raise Refusal("--check runs no commands; to run them, use --batch")
    return ScriptOptions(
        argv=argv,
        module=options.module,
        pause=not (options.no_pause or options.check or saved),
        watch=options.watch != "off",
        record=options.record or options.lines,
        lines=options.lines,
        save=_recording_path(options.save),
        save_on_fault=saved,
        keep_every=options.keep_every,
        check=options.check,
        steps=options.steps,
    )


def _recording_path(name: str | None) -> str | None:
    path = name and os.path.abspath(os.path.expanduser(name))
    if path and not os.access(os.path.dirname(path), os.W_OK):
        raise Refusal(f"cannot write {name}: its folder is missing or read-only")
    if path and os.path.isdir(path):
        raise Refusal(f"cannot write {name}: it is a folder")
    return path


def _run_unattended(launch: Launch, commands: list[str]) -> NoReturn:
    """Become the script, so that its stdin, output, signals and exit status are exactly its own."""
    launch.client_expected = bool(commands)
    folder, command = start.prepare(launch, supervised=False)
    if commands:
        client = [sys.executable, "-m", "tdebug", "attach", folder.id, "--only", "--batch"]
        client += [f"--command={line}" for line in commands]
        subprocess.run(["sh", "-c", '"$@" &', "sh", *client], stdin=subprocess.DEVNULL, stdout=2, check=True)
    start.become(command)


def _attach(verb: str, options: Namespace) -> int:
    from tdebug.client.debuggee import Debuggee

    log = ProgramFolder(home() / options.id).log if options.id and options.id.isalnum() else None
    if verb == "attach" and log and log.is_file():
        sys.stdout.buffer.write(log.read_bytes())
        return 0
    found, unreached = programs.on_hosts(options.hosts) if options.hosts else ([], [])
    remote = {(each.host.name, each.id): each for each in found}
    entries = registry.choose([each.entry() for each in found] if options.hosts else registry.alive(), options.id)
    if options.only and options.id:
        entries = [entry for entry in entries if entry.id.startswith(options.id) or options.id == str(entry.pid)]
    folders = [remote[entry.host, entry.id] if entry.host else ProgramFolder(home() / entry.id) for entry in entries]
    debuggee = Debuggee(folders, unreached)
    if verb == "attach":
        return _front_end(verb, debuggee, options, _has_screen() and not (options.batch or options.json))
    debuggee.open()
    debuggee.kill()
    return 2 if unreached else 0


def _front_end(verb: str, debuggee: "Debuggee", options: Namespace, screen: bool) -> int:
    if not screen:
        from tdebug.cli.lines import run_lines

        return run_lines(verb, debuggee, options)
    from tdebug.ui.terminal import show_screen

    status = show_screen(debuggee, options.commands, options.ascii, options.theme, can_relaunch=verb != "attach")
    if status is None:
        _start_again(verb, debuggee.status.breakpoints, options.commands)
    return status


def _start_again(verb: str, breakpoints: list[Breakpoint], given: list[str]) -> NoReturn:
    """Restart a program that has ended: run the same command line, with the breakpoints added."""
    from tdebug.client.commands.breakpoints import command_that_sets

    lines = [command_that_sets(point) for point in breakpoints if point.enabled]
    added = [f"--command={line}" for line in lines if line not in given]
    words, at = sys.argv[1:], int(verb != "open")
    start.become([sys.executable, "-m", "tdebug", *words[:at], *added, *words[at:]])
