import os

from tdebug.protocol.folders import ProgramFolder


def test_a_path_too_long_for_a_socket_works_through_a_link_that_is_then_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("TDEBUG_DIR", str(tmp_path / ("폴더" * 30)))
    folder = ProgramFolder.create()
    with folder.listen("agent") as listener, folder.connect("agent") as client, listener.accept()[0] as server:
        client.sendall(b"hello")
        assert server.recv(5) == b"hello" and (folder.path / "agent").is_socket()
        address = listener.getsockname()
    assert not address.startswith("/proc") and not os.path.lexists(os.path.dirname(address))  # macOS has no /proc.
