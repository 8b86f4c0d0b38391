"""tdebug's keys in the store that the ranks met through. Nothing here waits for a key, or for another rank."""

import os
import threading
from datetime import timedelta
from typing import Any, TypeVar

import msgspec

from tdebug.tensors import c10d

Posted = TypeVar("Posted")


class Store:
    """A store that has closed, as when rank 0 has ended, holds nothing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._client: tuple[object, Any] = None, None

    def post(self, key: str, value: object) -> None:
        self._call("set", self._key(key), msgspec.msgpack.encode(value))

    def read(self, key: str, kind: type[Posted]) -> Posted | None:
        data = self._get(key)
        return msgspec.msgpack.decode(data, type=kind | None) if data else None

    def add(self, key: str, amount: int) -> None:
        self._call("add", self._key(key), amount)

    def count(self, key: str) -> int:
        return int(self._get(key) or 0)

    def _get(self, key: str) -> Any:
        return self._call("check", [self._key(key)]) and self._call("get", self._key(key))

    def _key(self, key: str) -> str:
        """torchrun's store outlives a restart of its ranks, and a script may make its default group again."""
        return f"tdebug/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{c10d.default_groups_made()}/{key}"

    def _call(self, method: str, *args: Any) -> Any:
        with self._lock:
            try:
                return getattr(store, method)(*args) if (store := self._open()) is not None else None
            except RuntimeError:
                self._client = self._client[0], None  # Torch would print a warning at every attempt.
                return None

    def _open(self) -> Any:
        """Holding the script's store would keep its server or file. And it is locked while the script waits on it."""
        store = c10d.default_store()
        if not isinstance(store, c10d.TCPStore):
            return store
        if self._client[0] != (address := (store.host, store.port, c10d.default_groups_made())):
            self._client = address, None  # One attempt.
            self._client = address, c10d.TCPStore(store.host, store.port, timeout=timedelta(seconds=5))
        return self._client[1]


STORE = Store()
