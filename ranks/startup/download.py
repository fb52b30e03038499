"""Has each host fetch the shards that its ranks read, once every host is known to have room."""

import shutil
from pathlib import Path

import msgspec
import structlog

from lockstep.collectives.group import Group
from lockstep.collectives.rank_info import RankInfo
from lockstep.model.errors import ModelError
from lockstep.model.loading import hub
from lockstep.model.loading.checkpoint import INDEX_FILE, MissingShardError
from lockstep.ranks.preflight.units import format_bytes
from lockstep.ranks.startup.consensus import Consensus

log = structlog.get_logger()


class Wanted(msgspec.Struct):
    """The shards of one checkpoint that a rank reads."""

    model: str  # A hub id or a folder, as the user gave it.
    folder: Path
    shards: list[str]


def fetch_shards(
    wanted: list[Wanted], cache: str | None, rank_info: RankInfo, group: Group, consensus: Consensus
) -> None:
    """Make sure that each rank's folders hold its `wanted` shards. All ranks call it together."""
    mine = msgspec.msgpack.encode([each.shards for each in wanted])
    messages = group.all_gather_bytes(mine)

    def prepare() -> list[hub.Download]:
        if rank_info.local_rank:  # A host's first rank downloads for all of its ranks.
            return []
        on_host = messages[rank_info.rank : rank_info.rank + rank_info.local_world_size]
        by_rank = [msgspec.msgpack.decode(each, type=list[set[str]]) for each in on_host]
        downloads = []
        for each, shards in zip(wanted, zip(*by_rank, strict=True), strict=True):
            missing = [s for s in sorted(set().union(*shards)) if not (each.folder / s).exists()]
            if missing and not hub.is_folder(each.model):
                downloads.append(hub.prepare_download(each.model, each.folder, cache, missing))
            elif missing and (each.folder / INDEX_FILE).exists():
                raise MissingShardError(each.folder, missing)
        _check_disk(downloads)
        return downloads

    # No host starts before all have checked, so hosts that share a volume see the same free space.
    downloads = consensus.run(prepare)
    for download in downloads:
        log.info(
            "downloading weights",
            model=download.model,
            shards=len(download.shards),
            size=format_bytes(download.new_bytes),
            folder=str(download.folder),
        )

    def run() -> None:
        for download in downloads:
            download.run()

    consensus.run_long(run)


def _check_disk(downloads: list[hub.Download]) -> None:
    """Refuse downloads that the disk cannot hold. They all go to one cache."""
    if not downloads:
        return
    needed, folder = sum(each.new_bytes for each in downloads), downloads[0].folder
    free = shutil.disk_usage(folder).free
    if needed > free:
        models = " and ".join(each.model for each in downloads)
        raise ModelError(
            f"This host has yet to download {format_bytes(needed)} of {models}, but the disk of "
            f"{folder} has {format_bytes(free)} free. Free {format_bytes(needed - free)} there, or "
            "give --download-dir a folder on a larger disk."
        )
