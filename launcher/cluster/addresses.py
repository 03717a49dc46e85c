"""Where a master listens."""

import ipaddress
import re
import socket
from typing import NamedTuple

import psutil

from mokosh.engine import InputError


class Address(NamedTuple):
    """A host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, option: str) -> "Address":
        """From the value of `option`, which an error names. The host must exist."""
        match = re.fullmatch(r"(?:tcp://|tls://)?(?:\[([\da-fA-F:.]+)\]|([\w.-]*)):(\d{1,5})", text)
        if not match or int(match[3]) > 65535:
            raise InputError(f"{option} takes HOST:PORT, such as 127.0.0.1:8786, not {text!r}.")
        address = cls(match[1] or match[2] or "127.0.0.1", int(match[3]))
        try:
            number = address._resolved()
        except (OSError, UnicodeError) as error:
            raise InputError(f"{option}: there is no host {address.host}: {error}.") from error
        if number.is_unspecified:
            cards = psutil.net_if_addrs().values()
            own = [x.address for card in cards for x in card if x.family == socket.AF_INET]
            raise InputError(
                f"{option} needs the one address by which slaves reach the master. "
                f"This machine has {', '.join(own)}."
            )
        return address

    @property
    def is_loopback(self) -> bool:
        """Whether this machine alone can reach it."""
        return self._resolved().is_loopback

    def _resolved(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        return ipaddress.ip_address(found[0][4][0])

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
