"""`lockstep verify`: takes from a file's first receipt what the command line leaves open."""

import argparse
import os

from lockstep import __version__
from lockstep.config import VerifyTask
from lockstep.frontend.errors import ApiError
from lockstep.frontend.receipts.reading import read_claims

EXIT_STATUSES = {0: 0, VerifyTask.DIFFERS: 1, VerifyTask.UNVERIFIABLE: 2}
FAILED = 3
FIRST_SIGNAL_STATUS = 128


def follow_receipt(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """Set the model, the precision and the kernels. Exits with 2 if no receipt can be verified."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        parser.error("verify needs Lockstep's own launcher: use --ranks, not torchrun")
    if not (path := arguments.file).is_file():
        parser.error(f"{path} is not a file")
    try:
        receipts = [claim.receipt for claim in read_claims(path.read_bytes()) if claim.receipt]
    except (ApiError, OSError) as error:
        parser.error(f"cannot read {path}: {error}")
    first = next((each for each in receipts if each.origin.release == __version__), None)
    if first is None:
        release = receipts[0].origin.release
        parser.error(f"{path} is for the release {release!r:.60}, and this is {__version__!r}")
    origin, given = first.origin, vars(arguments)
    if not arguments.model:
        arguments.model = first.model
        given.setdefault("revision", origin.revision)
    for name in ("dtype", "quantization", "kv_cache_dtype"):
        given.setdefault(name, getattr(origin, name))
    if given.keys().isdisjoint({"draft_model", "num_drafts", "speculative_config"}):
        given.setdefault("speculative", "off")
    back_end, _, instruction_set = origin.kernels.partition("-")
    if back_end == "native":
        given.setdefault("device", "cpu")
        os.environ.setdefault("LOCKSTEP_MAX_CPU_ISA", instruction_set)


def exit_status(of_job: int) -> int:
    """Only an answer that differs gives 1, so that a script cannot take a crash for that."""
    return of_job if of_job > FIRST_SIGNAL_STATUS else EXIT_STATUSES.get(of_job, FAILED)
