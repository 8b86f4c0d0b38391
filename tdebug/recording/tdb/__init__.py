"""The `.tdb` file: a recording in safetensors, with no pickle. docs/recordings.md describes it."""

from tdebug.recording.files import replacing
from tdebug.recording.tdb.reading import load, read
from tdebug.recording.tdb.saved import Saved
from tdebug.recording.tdb.schema import MODEL_SEPARATOR, Scene
from tdebug.recording.tdb.writing import Written, write

__all__ = ["MODEL_SEPARATOR", "Saved", "Scene", "Written", "load", "read", "replacing", "write"]
