"""The reply to INFO, which managed services allow although they disable CONFIG."""

import re

from stampbus.transports.dsn import Host

_ONLINE_REPLICA = re.compile(rb"^slave\d+:ip=([^,]+),port=(\d+),state=online,offset=(\d+),lag=(\d+)", re.MULTILINE)


class ServerInfo:
    def __init__(self, reply: bytes) -> None:
        self._reply = reply

    def has_section(self, title: bytes) -> bool:
        return b"# " + title in self._reply

    def get_field(self, name: str) -> str:
        """Return the value of the field `name`, or an empty string if the server does not report it."""
        return self._reply.partition(b"\n%s:" % name.encode())[2].partition(b"\r")[0].decode()

    def get_synchronized_replicas(self) -> dict[Host, int]:
        """Return the seconds since each replica's last acknowledgement, omitting those in their initial sync."""
        if b"state=online" not in self._reply:
            return {}
        # A replica is online, with offset 0, while it still loads the snapshot. On a new primary, 0 is a real offset.
        is_zero_valid = self.get_field("repl_backlog_first_byte_offset") == "1"
        return {
            Host(address.decode(), int(port)): int(lag)
            for address, port, offset, lag in _ONLINE_REPLICA.findall(self._reply)
            if is_zero_valid or int(offset)
        }

    def is_promoted_from(self, primary: "ServerInfo") -> bool:
        """Return whether this server, a former replica of `primary`, has become a primary by promotion."""
        if self.get_field("role") != "master" or not (previous_id := self._get_previous_replication_id()):
            return False
        # A restart gives `primary` a new replication id and no previous one, so the two ids cannot match.
        return previous_id == primary.get_field("master_replid") or not primary._get_previous_replication_id()

    def _get_previous_replication_id(self) -> str:
        """Return an empty string for a server that has not been promoted, which reports zeros."""
        replication_id = self.get_field("master_replid2")
        return replication_id if replication_id.strip("0") else ""
