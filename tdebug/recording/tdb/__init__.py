"""The `.tdb` file: a recording in safetensors, with no pickle. docs/recordings.md describes it."""

from tdebug.recording.tdb.container import replacing
from tdebug.recording.tdb.reading import load, read
from tdebug.recording.tdb.saved import Saved
from tdebug.recording.tdb.schema import Scene
from tdebug.recording.tdb.writing import Written, write

__all__ = ["Saved", "Scene", "Written", "load", "read", "replacing", "write"]
