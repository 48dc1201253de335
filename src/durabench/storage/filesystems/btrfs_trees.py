"""Finds the disk writes that make no difference to what btrfs recovers.

btrfs never overwrites a tree block that is in use, and reaches every block from its superblock. So new
tree blocks count for nothing until a superblock arrives. The layouts are those of linux/btrfs_tree.h.
"""

from collections.abc import Iterator, Sequence

from durabench.storage.filesystems.row import DiskWrite

#: Each of these is an offset and a length. Tree blocks have the filesystem's id where superblocks do.
_FILESYSTEM_ID, _MAGIC_FIELD, _NODE_SIZE = (32, 16), (64, 8), (148, 4)
_MAGIC = b"_BHRfS_M"


def redundant_writes(epochs: Sequence[Sequence[DiskWrite]]) -> Iterator[DiskWrite]:
    superblock = next((w for writes in epochs for w in writes if _is_superblock(w)), None)
    if superblock is None:
        return
    filesystem_id = superblock.read(*_FILESYSTEM_ID)
    node_bytes = int.from_bytes(superblock.read(*_NODE_SIZE), "little")
    id_offset, id_bytes = _FILESYSTEM_ID

    def is_tree(write: DiskWrite) -> bool:
        nodes = range(0, write.size_bytes, node_bytes)
        return all(write.read(node + id_offset, id_bytes) == filesystem_id for node in nodes)

    for writes in epochs:
        if not any(map(_is_superblock, writes)):
            yield from filter(is_tree, writes)


def _is_superblock(write: DiskWrite) -> bool:
    return write.read(*_MAGIC_FIELD) == _MAGIC
