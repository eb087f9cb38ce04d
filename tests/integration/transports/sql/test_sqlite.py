import multiprocessing
import sqlite3
from contextlib import closing

import psutil
import pytest

from stampbus.errors import TransportError
from stampbus.transports import Outgoing
from tests.support.servers.sqlite import SqliteServer
from tests.support.transport_helpers import browse_all, fetch_exactly, get_payloads


def test_a_relative_path_is_fixed_when_the_transport_is_created(open_transport, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transport = open_transport("sqlite:///my%20bus%3F%25é.db")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    transport.send([Outgoing(b"here")])
    assert get_payloads(fetch_exactly(open_transport(f"sqlite:///{tmp_path}/my%20bus%3F%25é.db"), 1)) == [b"here"]
    with closing(sqlite3.connect(tmp_path / "my bus?%é.db")) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]


def test_counting_and_browsing_create_no_file(open_transport, tmp_path):
    transport = open_transport(f"sqlite:///{tmp_path}/bus.db")
    assert transport.depth()[:3] == (0, 0, 0)
    assert browse_all(transport) == []
    assert list(tmp_path.iterdir()) == []


def test_a_missing_directory_and_a_foreign_file_are_named(open_transport, tmp_path):
    with pytest.raises(TransportError, match=f"no directory {tmp_path}/missing"):
        open_transport(f"sqlite:///{tmp_path}/missing/bus.db").send([Outgoing(b"")])
    (tmp_path / "notes").write_text("not a database " * 100)
    with pytest.raises(TransportError, match="notes: file is not a database"):
        open_transport(f"sqlite:///{tmp_path}/notes").send([Outgoing(b"")])


def test_a_file_that_cannot_be_used_is_not_left_open(open_transport, tmp_path):
    (tmp_path / "notes").write_text("not a database " * 100)
    with pytest.raises(TransportError) as caught:
        open_transport(f"sqlite:///{tmp_path}/notes").depth()
    assert "not a database" in str(caught.value)
    assert str(tmp_path / "notes") not in [file.path for file in psutil.Process().open_files()]


@pytest.mark.parametrize("deleted", ["bus.db*", "bus.db"])
def test_messages_do_not_go_to_a_deleted_file(open_transport, tmp_path, deleted):
    transport = open_transport(f"sqlite:///{tmp_path}/bus.db")
    transport.send([Outgoing(b"deleted")])
    for file in tmp_path.glob(deleted):
        file.unlink()
    transport.send([Outgoing(b"kept")])
    transport.close()
    assert get_payloads(browse_all(transport)) == [b"kept"]


def test_a_locked_file_fails_a_send_with_a_known_outcome_but_can_be_read(open_transport):
    with SqliteServer() as server:
        open_transport(server.dsn).send([Outgoing(b"before")])
        transport = open_transport(server.dsn, timeout=0.3)
        server.stop()
        with pytest.raises(TransportError, match="locked") as caught:
            transport.send([Outgoing(b"private text")])
        assert not caught.value.outcome_unknown
        assert "private text" not in repr(caught.value) + repr(caught.value.__cause__)
        assert transport.depth().ready == 1
        server.start()
        transport.send([Outgoing(b"after")])
        assert get_payloads(fetch_exactly(transport, 2)) == [b"before", b"after"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_closing_in_the_parent_loses_no_message_of_its_child(open_transport, tmp_path):
    transport = open_transport(f"sqlite:///{tmp_path}/bus.db")
    transport.send([Outgoing(b"parent")])
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)

    def send_in_child():
        transport.send([Outgoing(b"child, before")])
        barrier.wait(30)
        barrier.wait(30)
        transport.send([Outgoing(b"child, after")])

    child = context.Process(target=send_in_child, daemon=True)
    child.start()
    barrier.wait(30)
    transport.depth()
    transport.close()
    barrier.wait(30)
    child.join(30)
    assert get_payloads(browse_all(transport)) == [b"parent", b"child, before", b"child, after"]


def test_a_commit_that_fails_after_the_ids_were_returned_fails_the_send(open_transport, tmp_path):
    transport = open_transport(f"sqlite:///{tmp_path}/bus.db")
    transport.send([Outgoing(b"before")])
    transport.close()
    with closing(sqlite3.connect(tmp_path / "bus.db", isolation_level=None)) as reader:
        reader.executescript("PRAGMA journal_mode = DELETE; BEGIN; SELECT * FROM stampbus_messages")
        for count in (1, 2):
            with pytest.raises(TransportError, match="locked") as caught:
                open_transport(f"sqlite:///{tmp_path}/bus.db", timeout=0.2).send([Outgoing(b"refused")] * count)
            assert not caught.value.outcome_unknown
    assert get_payloads(browse_all(transport)) == [b"before"]
