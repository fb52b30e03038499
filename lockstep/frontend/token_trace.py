"""What is kept of a choice's tokens: their routed experts, weights' versions and digests."""

import base64
import io
from itertools import groupby

import numpy as np

from lockstep.frontend.protocol.options import Json
from lockstep.frontend.receipts.receipt import Origin
from lockstep.frontend.submission import ServedBy
from lockstep.scheduler.request import RequestOutput

RowFormat = tuple[int, int, str]  # The layers, the experts in each, and their numpy type.


class TokenTrace:
    def __init__(self, row_format: RowFormat | None) -> None:
        self._row_format = row_format
        self._prompt_rows = b""
        self._rows: list[bytes] = []
        self._versions: list[str] = []
        # These three are for a receipt.
        self.tokens: list[int] = []
        self.digests: list[int] = []
        self.origins: set[Origin | None] = set()

    def add(self, output: RequestOutput, num_tokens: int, by: ServedBy) -> None:
        """Take in an output, of whose tokens the answer has kept `num_tokens`."""
        self._prompt_rows = self._prompt_rows or output.prompt_routed_experts
        # Even without a token, the first row is the prompt's last.
        self._rows += output.routed_experts[: max(num_tokens, not self._rows)]
        if by.weight_version is not None:
            self._versions += [by.weight_version] * num_tokens
        if output.digests and num_tokens:
            self.tokens += output.tokens[:num_tokens]
            self.digests += output.digests[:num_tokens]
            self.origins.add(by.origin)
        if kept := output.rewound_to:
            del self._rows[kept:], self._versions[kept:]

    def routed_experts(self, start: int = 0) -> str | None:
        """Return [tokens, layers, top_k] for each token but the last, as base64 of a .npy file."""
        if not (self._row_format and self._rows):
            return None
        *shape, dtype = self._row_format
        rows = np.frombuffer(b"".join([self._prompt_rows, *self._rows]), str(dtype))
        np.save(file := io.BytesIO(), rows.reshape(-1, *shape)[start:])
        return base64.b64encode(file.getbuffer()).decode()

    def weight_versions(self) -> list[Json]:
        """Return the runs of the answer's tokens that came from one version."""
        spans, end = [], 0
        for version, run in groupby(self._versions):
            start, end = end, end + len(list(run))
            spans.append({"version": version, "start": start, "end": end})
        return spans
