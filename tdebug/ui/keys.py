"""One table of keys, for the screen, its help and the manual."""

COMMAND_KEYS = {
    " ": "layer", "s": "step", "n": "next", "i": "stepi", "f": "finish", "c": "continue", "B": "backward",
    "backspace": "back", "r": "restart", "D": "detach",
}  # fmt: skip

KEYS = {
    "Running": [
        ("space", "layer: to the end of the next innermost module"),
        ("s n i f", "step, next, stepi, finish"),
        ("c B", "continue, backward"),
        ("backspace", "back, through the recording"),
        ("b u", "toggle a breakpoint on the cursor; run to the cursor"),
        ("ctrl+c", "pause the program, or end an evaluation"),
        ("r D q", "restart, detach, quit"),
        ("#", "the next rank, when there are several"),
    ],
    "The screen": [
        ("1-7", "show a pane; again to give it the arrow keys"),
        ("tab z", "move the arrow keys between panes; zoom to full screen"),
        ("arrows j k", "move; also page up, page down, home, end and the mouse"),
        (": / >", "console; filter the calls; type a line to the program"),
        ("F", "show the module's own forward in the source pane"),
        ("y t", "copy the pane's text; light or dark"),
        ("? ctrl+p", "help; command palette"),
    ],
    "Calls": [
        ("right left", "unfold a module into its ops, or an op into its ATen calls; fold"),
    ],
    "Tensor and Map": [
        ("[ ]", "choose a tensor"),
        ("a + -", "choose one of the other axes; step along it"),
        ("R C T", "change the axis of the rows, the columns or the tiles"),
        ("v L o l", "Tensor: values, layout, origin; log histogram"),
        ("m M N", "Tensor: jump to the minimum, the maximum, the first NaN"),
        ("w , .", "Map: zoom to one channel; previous and next page or channel"),
        ("e g", "Map: sort by energy; show the gradient beside it"),
    ],
    "Graph, Gradients and Findings": [
        ("enter", "go to the call"),
        ("- + left right", "Graph: fold or unfold a level, or one module"),
        ("o a", "Gradients: sort; list activations or parameters"),
    ],
    "Console": [
        ("tab up down", "complete; history"),
        ("pageup escape", "scroll; leave"),
    ],
}
