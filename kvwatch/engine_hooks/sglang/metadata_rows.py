"""The row of the engine's metadata buffers that goes with each handoff."""

from typing import Any

import torch

from kvwatch.detectors.handoff.metadata import WORDS, Metadata

# In the buffer of first tokens, of whose 16 columns the engine uses one.
_BINDING = slice(8, 8 + WORDS)
# What else of it reaches the client. The remainder is for a draft model, which one role may lack.
_REST = (
    *("cached_tokens", "output_token_logprobs_val", "output_token_logprobs_idx"),
    *("output_top_logprobs_val", "output_top_logprobs_idx"),
    *("output_customized_info", "output_customized_info_len"),
    *(f"output_token_sampling_{name}" for name in ("mask_len", "mask_idx", "logprobs")),
)


class MetadataRows:
    def __init__(self, buffers: Any) -> None:
        """On a CPU they are used through numpy, whose calls cost less."""
        found = (getattr(buffers, name, None) for name in ("output_ids", *_REST))
        tensors = [tensor for tensor in found if tensor is not None]
        self._is_on_host = tensors[0].is_cpu
        self._tokens, *self._rest = (t.numpy() if self._is_on_host else t for t in tensors)

    def read(self, row: int) -> Metadata:
        parts = (b[row] if self._is_on_host else b[row].cpu().numpy() for b in self._rest)
        words = self._tokens[row].tolist()
        return Metadata(words[0], b"".join(part.tobytes() for part in parts), words[_BINDING])

    def clear(self, row: int) -> None:
        """The engine writes only what its own half asks for. Decode's may ask for more."""
        with torch.inference_mode():
            for buffer in (self._tokens, *self._rest):
                buffer[row] = 0

    def bind(self, row: int, handoff_id: int, first_token: int) -> None:
        words = Metadata(first_token, self.read(row).rest).binding(handoff_id)
        with torch.inference_mode():
            self._tokens[row, _BINDING] = words if self._is_on_host else torch.tensor(words)
