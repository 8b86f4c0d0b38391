"""The safetensors shell: two tensors of bytes, `data` and `index`, so that the header never grows.

The library writes only tensors that are all in memory at once, and reads through a mapping that kills the process
if the file shrinks. So the few bytes of the header are written and read here.
"""

import json
import os
import weakref
import zlib
from collections import OrderedDict
from typing import IO, Any

import torch
from torch import Tensor

from tdebug.protocol.options import Refusal
from tdebug.recording.tdb.schema import Block
from tdebug.version import __version__

FORMAT = "tdebug-recording"
VERSION = 1
HEADER_BYTES = 504  # With its length, the data starts at 512.
HEADER_LIMIT = 100_000_000  # Safetensors' own.
PIECE_BYTES = 1 << 24


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = 0
        self.blocks: list[Block] = []
        file.write(self._header(0))  # An unfinished file says so: it has no index.

    def add(self, storage: torch.UntypedStorage) -> int:
        """Write a storage from any device, a piece at a time, and return the number of its block."""
        checksum, start = 0, self._size
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        for piece in whole.split(PIECE_BYTES) if whole.numel() > PIECE_BYTES else [whole]:
            data = piece.to("cpu", copy=True).numpy().data  # NumPy would pin the size of the user's own storage.
            checksum = zlib.crc32(data, checksum)
            self._size += self._file.write(data)  # Piece by piece, as a device may fail part of the way through.
        self.blocks.append(Block(start, whole.numel(), checksum))
        return len(self.blocks) - 1

    def finish(self, index: bytes) -> int:
        """Returns the size of the file."""
        packed = zlib.compress(index, 1)
        self._file.write(packed)
        self._file.seek(0)
        self._file.write(self._header(len(packed)))
        self._file.flush()
        return 8 + HEADER_BYTES + self._size + len(packed)

    def _header(self, index_size: int) -> bytes:
        about = {"format": FORMAT, "version": str(VERSION), "tdebug": __version__, "torch": torch.__version__[:60]}
        header = {
            "__metadata__": about,
            "data": {"dtype": "U8", "shape": [self._size], "data_offsets": [0, self._size]},
            "index": {"dtype": "U8", "shape": [index_size], "data_offsets": [self._size, self._size + index_size]},
        }
        return HEADER_BYTES.to_bytes(8, "little") + json.dumps(header).encode().ljust(HEADER_BYTES)


class Reader:
    """Holds the file open, so it may be renamed, replaced or deleted meanwhile."""

    def __init__(self, file: IO[bytes], name: str, budget: int) -> None:
        self.name, self._budget = name, budget
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._cache: OrderedDict[tuple[int, int], Tensor] = OrderedDict()
        self._cached = 0
        size = os.fstat(self._descriptor).st_size
        header, self._base = self._header(size)
        try:
            (self._data, _), (self._index, self._end) = (
                map(int, header[part]["data_offsets"]) for part in ("data", "index")
            )
        except (KeyError, TypeError, ValueError):
            raise self.damaged("its header does not say where its parts are") from None
        if size < self._base + self._end:
            raise Refusal(f"{name} is truncated: it has {size:,} of its {self._base + self._end:,} bytes")
        if not 0 <= self._index < self._end:
            raise Refusal(f"{name} is truncated: it was never finished")

    def damaged(self, why: object) -> Refusal:
        return Refusal(f"{self.name} is damaged: {why}")

    def _header(self, size: int) -> tuple[dict[str, Any], int]:
        start = os.pread(self._descriptor, 64, 0)
        length = int.from_bytes(start[:8], "little")
        foreign = f"{self.name} is not a tdebug recording"
        if not size:
            raise Refusal(f"{foreign}: it is empty")
        if start.startswith(b"version https://git-lfs"):
            raise Refusal(f"{foreign}, but a Git LFS pointer to one: run git lfs pull")
        if length > HEADER_LIMIT or start[8:9] not in (b"{", b""):
            raise Refusal(f"{foreign}; those are written by save and --save-on-fault")
        if size < 8 + length:
            raise Refusal(f"{self.name} is truncated: it ends inside its header")
        try:
            header = json.loads(os.pread(self._descriptor, length, 8))
        except (ValueError, RecursionError):
            raise self.damaged("its header cannot be read") from None
        about = header.get("__metadata__")
        if not isinstance(about, dict) or about.get("format") != FORMAT:
            raise Refusal(f"{foreign}, but some other safetensors file; if it holds weights, use --weights")
        version = str(about.get("version"))
        if not (version.isdecimal() and len(version) < 9):
            raise self.damaged("its header has no version")
        if int(version) > VERSION:
            raise Refusal(
                f"{self.name} has format version {version}, from the newer tdebug {about.get('tdebug')}. "
                f"This is tdebug {__version__}, which reads up to version {VERSION}: upgrade it."
            )
        return header, 8 + length

    def index(self) -> bytes:
        try:
            return zlib.decompress(self._read(self._index, self._end - self._index).numpy().data)
        except zlib.error:
            raise self.damaged("its index fails its checksum") from None

    def block(self, block: Block) -> Tensor:
        """The bytes of a block. The latest ones stay in memory, within the budget."""
        key = block.start, block.size
        if key not in self._cache:
            if not 0 <= block.start <= block.start + block.size <= self._end:
                raise self.damaged("a tensor lies outside it")
            while self._cache and self._cached + block.size > self._budget:
                self._cached -= self._cache.popitem(last=False)[1].numel()
            data = self._read(self._data + block.start, block.size)
            if zlib.crc32(data.numpy().data) != block.crc32:
                raise self.damaged("this tensor fails its checksum")
            self._cache[key] = data
            self._cached += block.size
        self._cache.move_to_end(key)
        return self._cache[key]

    def _read(self, start: int, size: int) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        room, done = data.numpy().data, 0
        while done < size:
            try:
                count = os.preadv(self._descriptor, [room[done : done + PIECE_BYTES]], self._base + start + done)
            except OSError as error:
                raise Refusal(f"cannot read {self.name}: {error.strerror}") from None
            if not count:
                raise Refusal(f"{self.name} has been truncated since it was opened")
            done += count
        return data
