"""The screen. All its state changes on the event loop. Workers get snapshots, ask the program, and post results back.

A key goes from `keyboard.py`, through the table in `actions.py`, to an `action_` method of a pane or of
`global_actions.py`. `follower.py` answers the program's stops, and `controller.py` runs commands.
"""
