"""The one table of actions. Keys, hints, help, the palette and the manual's tables all come from it.

To add a key, add a row here, and a method `action_NAME` to `GlobalActions`, the console, or the pane of that group.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from tdebug.client.commands.table import COMMANDS

Hint = tuple[str, str]  # A key, and a word or two on what it does.
# When a key acts: at once; at once, in a prompt too; after the keys before it; when the cursor has followed them;
# or when the panes have too.
Timing = Literal["now", "in_prompt", "in_order", "at_cursor", "when_drawn"]
ALIASES = {"k": "up", "j": "down", "=": "+", "shift+tab": "tab", "ctrl+q": "q", "ctrl+d": "q"}
_GLYPHS = {"up": "↑", "down": "↓", "left": "←", "right": "→", "escape": "esc"}
BACK_AND_FORTH = (-1, 1)
# The footer's modes, by the kind of stop. The others are "fault", "failed" and "finished".
MOVING = "in_forward in_backward"


@dataclass(frozen=True)
class Action:
    keys: str  # With spaces between them.
    name: str
    help: str
    hints: dict[str, str] = field(default_factory=dict)  # Its label in the footer, or in a pane's mode.
    arguments: tuple[object, ...] = ()  # The method's argument for each key, if it takes one.
    only_in: str = ""  # The one mode in which it applies, if not in all.
    timing: Timing = "now"

    def perform(self, owner: object, key: str) -> None:
        arguments = [self.arguments[self.keys.split().index(key)]] if self.arguments else []
        getattr(owner, f"action_{self.name}")(*arguments)

    @property
    def key_label(self) -> str:
        labels = [_GLYPHS.get(key, key) for key in self.keys.split()]
        return "".join(labels) if all(len(label) == 1 for label in labels) else labels[0]


def _command(key: str, name: str, modes: str = "") -> Action:
    """A key that runs a command. Its help is the first sentence of the command's."""
    summary = COMMANDS[name].summary.partition(". ")[0].removesuffix(".")
    return Action(
        key, "command", f"{name}: {summary[0].lower()}{summary[1:]}", _in(modes, name), (name,), timing="in_order"
    )


def _in(modes: str, label: str) -> dict[str, str]:
    return dict.fromkeys(modes.split(), label)


_CHOOSE_TENSOR = Action("[ ]", "step_tensor", "choose a tensor", _in("tensor origin map zoomed", "tensor"), (-1, 1))
_VARIABLES = Action(
    "V", "toggle_variables", "offer the frame's variables, or the call's tensors", {"tensor": "variables"}
)
_CONTAINERS = Action("O", "toggle_containers", "open or close the containers among the variables")
_NEXT_AXIS = Action("a", "next_axis", "choose one of the axes that are not drawn", _in("values map zoomed", "axis"))
_STEP_AXIS = Action("+ -", "step_axis", "step along that axis", _in("values map zoomed", "step"), (1, -1))

ACTIONS: dict[str, list[Action]] = {
    "General": [
        Action("ctrl+c", "pause", "pause the program, or end an evaluation", {"live": "pause"}, timing="in_prompt"),
        _command("D", "detach", "live"),
        Action("?", "help", "this help", {"footer": "help"}),
        Action("q", "quit", "quit; asks first in a training run", {"footer": "quit"}),
        Action(
            "r",
            "restart",
            "restart; asks first in a training run",
            _in("failed finished", "restart"),
            timing="in_order",
        ),
        Action("ctrl+z", "suspend", "suspend tdebug, but not the program; fg returns", timing="in_prompt"),
        Action("ctrl+p", "palette", "search the commands and actions", timing="in_prompt"),
    ],
    "Running": [
        _command("space", "layer", MOVING),
        _command("s", "step", MOVING),
        _command("n", "next", MOVING),
        _command("i", "stepi"),
        _command("f", "finish"),
        _command("c", "continue", f"{MOVING} fault"),
        _command("B", "backward", "in_forward"),
        replace(_command("x", "nextline"), hints={"line": "next line"} | _in("caller forward", "step by line")),
        replace(_command("X", "stepline"), hints={"line": "into"}),
        Action(
            "backspace",
            "command",
            "back: one hook backwards through the recording",
            _in("fault failed finished", "back"),
            ("back",),
            "",
            "in_order",
        ),
        Action("p", "command", "back --line: one line backwards", {"line": "back"}, ("back --line",), "", "in_order"),
        Action("I", "command", "back --op: one op backwards", {}, ("back --op",), "", "in_order"),
        Action(
            "K J",
            "command",
            "up, down: look at the call or frame around this one, or inside it",
            _in("fault failed", "up, down"),
            ("up", "down"),
            "",
            "in_order",
        ),
        Action(
            "b",
            "toggle_breakpoint",
            "toggle a breakpoint on the cursor",
            _in(f"{MOVING} source", "break"),
            timing="at_cursor",
        ),
        Action("u", "run_to_cursor", "run to the cursor", {"calls": "run to", "source": "run to"}, timing="at_cursor"),
        Action("#", "next_rank", "look at the next rank; of many, the next at another place"),
    ],
    "Going back": [
        _command("S", "skipstep"),
        Action(
            "U",
            "rollback",
            "roll back to the kept step that is shown or offered; asks first",
            {"past": "roll back to here"},
            timing="in_order",
        ),
        Action(
            "P", "command", "rewind now: return to the present", {"past": "present"}, ("rewind now",), "", "in_order"
        ),
    ],
    "The screen": [
        Action(":", "prompt", "open the console", {"footer": "console"}, ("console",)),
        Action("/", "prompt", "filter the calls", {"calls": "filter"}, ("filter",)),
        Action(">", "prompt", "type a line to the program", {"output": "type to the program"}, ("input",)),
        Action("1 2 3 4 5 6 7 8", "show_pane", "show a pane; again to give it the arrow keys", {}, tuple(range(8))),
        Action(
            "$",
            "command",
            "profile: parameters, FLOPs, time and memory",
            _in("in_forward finished", "profile"),
            (":profile",),
            "",
            "in_order",
        ),
        Action("tab", "switch_focus", "move the arrow keys to the other box", {"footer": "pane"}),
        Action("z", "zoom", "zoom to full screen, or back", {"footer": "zoom"}),
        Action(
            "0",
            "swap_source",
            "give the source the large box, or the calls",
            _in("caller forward", "large") | {"source": "calls"},
        ),
        Action("F", "toggle_source", "show the module's own forward", {"caller": "its forward", "forward": "the call"}),
        Action("y", "copy", "copy the pane's text, or the name under the cursor"),
        Action("t", "toggle_theme", "switch between light and dark"),
        Action(
            "escape", "reset_view", "clear the zoom, the filter, the profile's columns and the console's last result"
        ),
    ],
    # These go to the box that has the focus. A pane's own group can give them another meaning.
    "Moving": [
        Action("up down", "move_row", "move by a row; so does the mouse", {}, BACK_AND_FORTH),
        Action("left right", "move_column", "move by a column", {}, BACK_AND_FORTH),
        Action("pageup pagedown", "move_page", "move by a page", {}, BACK_AND_FORTH),
        Action("home end", "move_to_end", "move to the first or the last", {}, BACK_AND_FORTH),
        Action("enter", "open", "open what is under the cursor"),
    ],
    "Calls": [
        Action("right", "unfold", "unfold a module into its ops, or an op into its ATen calls", {"calls": "ops"}),
        Action("left", "fold", "fold the call, or go to the one around it", {"calls": "fold"}),
    ],
    "Source": [
        Action("enter", "open", "go to the line's ops, or look at its variables", {"source": "its ops"}),
        Action("left right", "move_column", "in a loop: the pass before or after", {"source": "pass"}, BACK_AND_FORTH),
    ],
    "Tensor": [
        Action("enter", "open", "in the origin: go to that call", {"origin": "go there"}),
        _CHOOSE_TENSOR,
        _VARIABLES,
        _CONTAINERS,
        Action("v", "toggle_view", "show only the values", {"tensor": "values", "values": "back"}, ("values",)),
        Action("L", "toggle_view", "show the layout in storage", {"tensor": "layout"}, ("layout",)),
        Action("o", "toggle_view", "show the origin", {"tensor": "origin", "origin": "back"}, ("origin",)),
        Action("l", "toggle_log", "put the histogram on a log scale", {"tensor": "log"}),
        Action("R", "cycle_axis", "change the axis of the rows", {"values": "rows"}, (0,)),
        Action("C", "cycle_axis", "change the axis of the columns", {"values": "columns"}, (1,)),
        _NEXT_AXIS,
        _STEP_AXIS,
        Action("m", "locate", "jump to the minimum", _in("tensor values", "min"), ("min",)),
        Action("M", "locate", "jump to the maximum", _in("tensor values", "max"), ("max",)),
        Action("N", "locate", "jump to the first NaN", _in("tensor values", "NaN"), ("nan",)),
    ],
    "Map": [
        _CHOOSE_TENSOR,
        _VARIABLES,
        _CONTAINERS,
        Action("w", "open", "zoom to one channel, or back", {"map": "zoom", "zoomed": "all"}),
        Action("escape", "open", "back to all the channels", only_in="zoomed"),
        Action(", .", "move_page", "previous or next page or channel", {"map": "page", "zoomed": "channel"}, (-1, 1)),
        Action("m", "toggle_scale", "one scale and extremes, or a scale for each tile and means", {"map": "scale"}),
        Action("e", "toggle_energy", "sort the channels by energy", {"map": "energy"}),
        Action("g", "toggle_gradient", "show the gradient beside it", _in("map zoomed", "gradient")),
        _NEXT_AXIS,
        _STEP_AXIS,
        Action("T R C", "cycle_axis", "change the axis of tiles, rows, columns", _in("map zoomed", "axes"), (0, 1, 2)),
    ],
    "Graph": [
        Action("enter", "open", "go to the call", {"graph": "go to call"}),
        Action("- +", "change_depth", "fold or unfold a level", {"graph": "fold all"}, BACK_AND_FORTH),
        Action("left right", "move_column", "fold or unfold one module", {"graph": "fold one"}, BACK_AND_FORTH),
    ],
    "Gradients": [
        Action("o", "next_order", "change the order", {"gradients": "order"}),
        Action("a", "toggle_activations", "list activations or parameters", {"gradients": "activations/parameters"}),
        Action("enter", "open", "go to the call", {"gradients": "go to call"}),
    ],
    "Findings": [
        Action("enter", "open", "go to the call and its line", {"findings": "go to the line"}),
        Action("left right", "move_column", "hide or show the consequences", {"findings": "consequences"}, (-1, 1)),
    ],
    "Output": [
        Action("up down", "move_row", "scroll", {"output": "scroll"}, BACK_AND_FORTH),
    ],
    "Training": [
        Action("left right", "move_column", "move the cursor through the steps", {"training": "step"}, BACK_AND_FORTH),
        Action("enter", "open", "rewind to the kept step at the cursor", {"training": "rewind"}),
        Action(
            "[ ]",
            "move_to_kept",
            "previous or next kept step",
            {"training": "kept"},
            BACK_AND_FORTH,
            timing="when_drawn",
        ),
        Action("up down", "move_row", "choose a layer", {"training": "layer"}, BACK_AND_FORTH),
        Action("m M", "next_metric", "next or previous metric of the map", {"training": "metric"}, (1, -1)),
        Action("- +", "change_depth", "fold or unfold a level of modules", {"training": "fold"}, BACK_AND_FORTH),
        Action("o", "toggle_fold", "unfold this module, or fold the one around it", {"training": "open"}),
        Action("l", "toggle_log", "switch between a log scale and a linear one", {"training": "log"}),
        Action(
            "a", "toggle_relative", "shade by the figure, or by its multiple of the usual", {"training": "absolute"}
        ),
        Action("w", "toggle_zoom", "zoom to one step a column, or back", {"training": "zoom in"}),
        Action(", .", "move_far", "move the cursor by ten columns", {}, BACK_AND_FORTH),
        Action("home end", "move_to_end", "go to the first step, or follow the latest", {}, BACK_AND_FORTH),
    ],
    "Profile": [
        Action("o", "next_order", "sort by the next column", {"profile": "sort"}),
        Action("a", "toggle_own", "rank all modules by their own figures, or show the tree", {"profile": "own"}),
        Action("m", "toggle_memory", "show memory through the step", {"profile": "memory", "memory": "table"}),
        Action("left right", "move_column", "fold or unfold one module", {"profile": "fold"}, BACK_AND_FORTH),
        Action("- +", "change_depth", "fold or unfold a level", {"profile": "fold all"}, BACK_AND_FORTH),
        Action("enter", "open", "go to the module's latest call"),
    ],
    "Diff": [
        Action("up down", "move_row", "choose a call", {"diff": "call"}, BACK_AND_FORTH),
        Action(", .", "step_channel", "previous or next channel", {"diff": "channel"}, BACK_AND_FORTH),
        Action("d", "first_divergence", "go to the first divergence", {"diff": "first divergence"}),
    ],
    "Console": [
        Action("enter", "submit", "run the line", {"console": "run", "filter": "keep", "input": "send to the program"}),
        Action("tab", "complete", "complete", {"console": "complete"}, only_in="console"),
        Action("up down", "recall", "earlier lines", {"console": "history"}, BACK_AND_FORTH, only_in="console"),
        Action("pageup pagedown", "scroll", "scroll", {"console": "scroll"}, BACK_AND_FORTH),
        Action("escape", "cancel", "leave", {"console": "leave", "filter": "clear", "input": "leave"}),
    ],
}
# The top of the help: what people come to do, and the keys or commands for it.
TASKS = {
    "Fix an exception": "c runs to it, and 5 explains it. K goes to the caller, and p a line back.",
    "See shapes": "space runs a layer, and x a line. 0 shows the source with each line's tensors.",
    "Find a NaN": "c stops at it, and 5 names the op. In pane 1, o shows where a tensor came from.",
    "It does not learn": "tdebug run --check --steps 200 finds the most. Here, c trains and 7 plots it.",
    "Undo a loss spike": ":catch loss-spike on, then c. S drops the update. In pane 7, enter rewinds.",
    "Read attention": ":until and the module's name, then :map attention. In pane 2, w zooms to a head.",
    "See a prediction": "c, then :topk. :saliency shows what drove it, and :whatif tries an edit.",
    "Find a slow layer": "$ profiles. There, a ranks the layers, and m shows the memory.",
    "It hangs": "ctrl+c pauses it, and :stacks shows every thread and rank.",
}
GLOBAL = ("General", "Running", "Going back", "The screen")  # The groups that `GlobalActions` handles.


def in_groups(*groups: str) -> Iterator[Action]:
    return (action for group in groups for action in ACTIONS.get(group, []))


def keys_of(group: str) -> set[str]:
    return {key for action in ACTIONS[group] for key in action.keys.split()}


def find(key: str, *groups: str, mode: str = "") -> Action | None:
    """The first action in these groups that has the key."""
    matches = (action for action in in_groups(*groups) if key in action.keys.split() and action.only_in in ("", mode))
    return next(matches, None)


def hints(mode: str, group: str = "", focused: bool = True) -> list[Hint]:
    """The hints of one mode: those of its own group first. Without the focus, a box gets no arrow key and no Enter."""
    elsewhere = set() if focused else keys_of("Moving")
    return [
        (("tab " if elsewhere & set(action.keys.split()) else "") + action.key_label, action.hints[mode])
        for action in in_groups(group, *GLOBAL)
        if mode in action.hints
    ]


def help_rows(group: str) -> list[tuple[list[str], str]]:
    """Each action's keys, with their aliases, and what they do."""
    rows = []
    for action in ACTIONS[group]:
        keys = action.keys.split()
        aliases = [alias for alias, key in ALIASES.items() if key in keys and group != "Console"]
        rows.append((keys + aliases, action.help))
    return rows
