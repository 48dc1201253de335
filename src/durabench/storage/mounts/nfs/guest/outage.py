"""A dropped link, as the server guest makes it.

The guest gives up its address, so that its kernel hears and answers nothing. The client's connection is
also reset, because NFS 4 would otherwise only wait, and never have to reconnect or give up.
"""

import _socket
import select
import struct
import time

from . import machine

_IP, _TCP = 0x0800, 6
_RESET, _ACK = 0x04, 0x10
#: Of a segment that arrives: the protocol, both addresses, both ports, what it acknowledges, its flags.
_ARRIVING = struct.Struct("!9xB2x4s4sHH4xIxB")
#: The version, length, hops, protocol, checksum and both addresses; and both ports, the sequence
#: number, the header's length, the flags and the checksum.
_IP_HEADER, _TCP_HEADER = struct.Struct("!BxH4xBBH4s4s"), struct.Struct("!HHI4xBB2xH2x")
_IP_VERSION_AND_LENGTH, _TCP_LENGTH, _HOPS = 0x45, 0x50, 64


def _checksum(data: bytes) -> int:
    """The Internet checksum is the negated sum of 16-bit words, in ones' complement."""
    return -int.from_bytes(data) % 0xFFFF


def _reset_for(packet: bytes) -> bytes | None:
    """Return the packet that resets this one's connection. One that asks for a new one gets none."""
    protocol, client, server, its_port, our_port, expected, flags = _ARRIVING.unpack_from(packet)
    if protocol != _TCP or flags & (_ACK | _RESET) != _ACK:
        return None
    tcp = (our_port, its_port, expected, _TCP_LENGTH, _RESET)
    ip = (_IP_VERSION_AND_LENGTH, _IP_HEADER.size + _TCP_HEADER.size, _HOPS, _TCP)
    pseudo_header = server + client + struct.pack("!HH", _TCP, _TCP_HEADER.size)
    tcp_sum = _checksum(pseudo_header + _TCP_HEADER.pack(*tcp, 0))
    ip_sum = _checksum(_IP_HEADER.pack(*ip, 0, server, client))
    return _IP_HEADER.pack(*ip, ip_sum, server, client) + _TCP_HEADER.pack(*tcp, tcp_sum)


class Outage:
    """The link is down from the moment that this is made."""

    def __init__(self, outage_s: float) -> None:
        self._wire = _socket.socket(_socket.AF_PACKET, _socket.SOCK_DGRAM, _socket.htons(_IP))
        machine.set_address(machine.NO_ADDRESS)
        self._ends_s = time.monotonic() + outage_s

    def last(self, console: int) -> bool:
        """Keep the link down. Return true once it is back, or false when the host has a command."""
        while (left_s := self._ends_s - time.monotonic()) > 0:
            ready, _, _ = select.select([self._wire.fileno(), console], [], [], left_s)
            if console in ready:
                return False
            if ready:
                packet, sender = self._wire.recvfrom(_ARRIVING.size)
                if len(packet) == _ARRIVING.size and (reset := _reset_for(packet)):
                    self._wire.sendto(reset, sender)
        machine.set_address(machine.SERVER_ADDRESS)
        self._wire.close()
        return True
