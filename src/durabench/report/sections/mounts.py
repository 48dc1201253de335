"""What a network mount was found to do, in plain words, and what a test of it leaves open."""

from collections.abc import Iterator, Mapping

from durabench.records.schema import MountFacts, Target
from durabench.records.targets import is_served
from durabench.report.analysis.mounts import drops_directory_flush, on_network
from durabench.report.blocks import Block, Bullets, Line, Section, sections_of
from durabench.report.wording import listed

_CLIENTS = {
    "served": "run by durabench, with its server",
    "commands": "restarted with the commands of --mount and --unmount",
    "other-client": "left running, and judged through --other-client",
}
_FATES = {True: "survives", False: "is lost", None: "was not tried"}
_ON_LINK_LOSS = {
    "": "was not tried",
    "arrives": "arrives all the same",
    "raises": "fails with an error",
    "vanishes": "reports success, but never arrives",
    "hangs": "hangs",
}
CAREFUL_SAVE = (
    "A careful save writes one small file, flushes it, renames it, and flushes its directory. No saver "
    "is blamed for what that loses."
)


def mount_facts(facts: MountFacts) -> dict[str, str]:
    after_cut = _FATES[facts.survives_power_cut]
    if drops_directory_flush(facts):
        after_cut = "survives only if the file is flushed again after the rename"
    client = _CLIENTS[facts.access]
    return {
        "Client": f"{facts.summary}; {client}" if facts.summary else client,
        "If the client is lost": f"a careful save {_FATES[facts.survives_client_loss]}",
        "If the server loses power": f"a careful save {after_cut}",
        "If the link drops": f"a careful save {_ON_LINK_LOSS[facts.on_link_loss]}",
    }


def mount_blocks(targets: Mapping[str, Target]) -> list[Block]:
    blocks: list[Block] = []
    for name, target in targets.items():
        if target.mount:
            facts = mount_facts(target.mount).items()
            blocks.append(Line("", f"{name}:"))
            blocks.append(Bullets([Line(f"{text}.", f"{fact}:") for fact, text in facts]))
    return [*blocks, Line(CAREFUL_SAVE, aside=True)] if blocks else []


def mount_section(targets: Mapping[str, Target]) -> list[Section]:
    return sections_of({"What the mount does": mount_blocks(targets)})


def limits_of_mounts(targets: Mapping[str, Target]) -> Iterator[str]:
    """Yield what no verdict on these targets speaks for, each beginning with the thing not tested."""
    if served := listed(name for name, target in targets.items() if is_served(target)):
        yield (
            f"Your own server. The one behind {served} has one disk and runs on this machine, so it "
            "proves nothing about Amazon's S3, a cluster or your own. Test your mount with "
            "--other-client DIR, or with --mount CMD --unmount CMD."
        )
    if own := listed(name for name, t in targets.items() if t.mount and not is_served(t)):
        yield (
            f"A dropped link on {own}. durabench drops only the link to a server that it runs. Try the "
            "like of your mount with --fs sshfs, s3fs, rclone or nfs."
        )
    plain = (name for name, t in targets.items() if t.asked and on_network(t) and not t.mount)
    if names := listed(plain):
        yield (
            f"The loss of the client of {names}. If that is a network mount, a flushed checkpoint may "
            "never have left this machine. Add --other-client DIR, or --mount CMD --unmount CMD, or "
            "try its like with --fs sshfs, s3fs, rclone or nfs."
        )
