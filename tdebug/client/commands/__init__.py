"""The commands, one file for each subject. `table.py` lists the files."""
