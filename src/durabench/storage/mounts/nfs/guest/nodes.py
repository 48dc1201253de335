"""The names that the host's kernel has looked up, by the numbers under which it knows them.

A node holds a name and no descriptor. NFS hides a file that is removed while open under another name,
so a descriptor that the saver never opened would change what its calls do.
"""

from __future__ import annotations

import errno

from . import fuse


class Node:
    """One name of a file. Each hard link has a node of its own."""

    def __init__(self, number: int, parent: Node | None, name: bytes) -> None:
        self.number, self.parent, self.name = number, parent, name
        self.children: dict[bytes, Node] = {}
        self.lookups = 0
        self.inode = 0
        self.is_symlink = False
        #: The descriptors that are open on it.
        self.descriptors: set[int] = set()

    def path(self, name: bytes = b"") -> bytes:
        """Return a path to the file, or to ``name`` in it. One that was removed has a path while open."""
        if self.parent is not None:
            own = self.parent.path(self.name)
        elif self.number == fuse.ROOT_NODE:
            own = self.name
        elif self.descriptors:
            own = b"/proc/self/fd/%d" % min(self.descriptors)
        else:
            raise OSError(errno.ESTALE, "The file was removed")
        return b"%s/%s" % (own, name) if name else own

    def detach(self) -> None:
        if self.parent is not None:
            del self.parent.children[self.name]
            self.parent = None

    def attach(self, parent: Node, name: bytes) -> None:
        """Move it to this name, in place of the node that was there."""
        self.detach()
        if replaced := parent.children.get(name):
            replaced.detach()
        self.parent, self.name = parent, name
        parent.children[name] = self


class Nodes:
    """All the nodes that the host still knows. No number is given out twice."""

    def __init__(self, root: bytes) -> None:
        self._by_number = {fuse.ROOT_NODE: Node(fuse.ROOT_NODE, None, root)}
        self._last_number = fuse.ROOT_NODE

    def __getitem__(self, number: int) -> Node:
        return self._by_number[number]

    def look_up(self, parent: Node, name: bytes) -> Node:
        node = parent.children.get(name)
        if node is None:
            self._last_number += 1
            node = self._by_number[self._last_number] = Node(self._last_number, None, name)
            node.attach(parent, name)
        node.lookups += 1
        return node

    def forget(self, number: int, lookups: int) -> None:
        node = self[number]
        node.lookups -= lookups
        if node.lookups <= 0 and number != fuse.ROOT_NODE:
            self._by_number.pop(number).detach()
