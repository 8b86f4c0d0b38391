"""The screen. All its state changes on the event loop. Workers get snapshots, ask the program, and post results back.

A key goes from `keyboard.py`, through the table in `actions.py`, to an `action_` method of the controller or of a pane.
"""
