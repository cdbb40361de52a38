"""What a running model needs beside its weights. The converter's promise and the loader's limit both come from here."""

from dataclasses import dataclass

import mlx.core as mx

from ..config import Config
from ..model.attention import ATTENTION_BUDGET
from ..model.cache import CacheLayout

PREFILL_ROWS, CONCURRENCY = 2048, 16  # the defaults of `load`
SHARED_CHUNK = 512  # prefill rows in a pass that also decodes
MIN_CHUNK = 64
MAX_SAMPLED_ROWS = 64  # drafts are cut short beyond this many rows of logits
DRAFT_VOCABULARY = 65536  # the drafter keeps a copy of this many of the head's rows

LAYERS_IN_FLIGHT = 4  # how many layers' activations are held at once, at MLX's default limits
SAMPLING_COPIES = 24  # float32 arrays of the logits' size, in the sampler and the drafter's
WINDOW_COPIES = 2  # of a sliding window while decoding, beside the one that is counted as cache
SCORE_COPIES = 4  # of the attention scores, where attention is not fused
UNPACKED_LAYERS = 2  # prefill unpacks a quantized layer whole
SPARE_SNAPSHOTS = 6  # a full context still has room for its next turn's snapshots, and a few earlier ones
SNAPSHOT_PAYBACK = 4  # a regular snapshot follows at least this many times its own bytes in global entries
MIN_SNAPSHOT_SPACING = 256
DISK_BACKLOG_SNAPSHOTS = 4
FUSED_HEAD_SIZES = (64, 128)


@dataclass(frozen=True)
class MemoryPlan:
    layout: CacheLayout
    weights: int  # with the drafter's head
    prefill_rows: int = PREFILL_ROWS
    concurrency: int = CONCURRENCY
    on_gpu: bool = True
    uses_disk: bool = False
    adapted_experts: bool = False
    shared_chunk: int = SHARED_CHUNK
    layers_in_flight: int = LAYERS_IN_FLIGHT

    def needed(self, context: int) -> int:
        """The least limit at which one sequence can reach `context` tokens."""
        return self._fixed_bytes + context * (self.layout.bytes_per_token + self._scratch_per_token)

    def context(self, limit: int) -> int:
        """The longest sequence, prompt and reply together."""
        tokens = (limit - self._fixed_bytes) // max(1, self.layout.bytes_per_token + self._scratch_per_token)
        return max(0, min(tokens, self.layout.config.context_length))

    def cache_bytes(self, limit: int) -> int:
        """The memory for the KV caches of running sequences and of cached prefixes together."""
        scratch = self.context(limit) * self._scratch_per_token
        return limit - self.weights - self.working_bytes - self.disk_backlog - scratch

    def attention_budget(self, limit: int) -> int:
        """Rows x context of a pass that others wait for. Where attention is not fused, of every pass."""
        if self.attention_is_fused:
            return ATTENTION_BUDGET
        return min(ATTENTION_BUDGET, MIN_CHUNK * self.context(limit))  # unfused attention holds every score

    @property
    def attention_is_fused(self) -> bool:
        return self.on_gpu and self.layout.config.head_dim in FUSED_HEAD_SIZES

    @property
    def working_bytes(self) -> int:
        """Room for one pass: a whole prefill chunk, or a shorter one beside the largest batch of replies."""
        config = self.layout.config
        sampled_rows = max(MAX_SAMPLED_ROWS, self.concurrency)
        logits = sampled_rows * config.vocab_size * mx.float32.size * SAMPLING_COPIES
        windows = self.concurrency * WINDOW_COPIES * self.layout.window_bytes
        shared_rows = min(self.prefill_rows, self.shared_chunk) + sampled_rows
        return max(self._pass_bytes(self.prefill_rows), self._pass_bytes(shared_rows) + logits + windows)

    @property
    def snapshot_spacing(self) -> int:
        tokens_as_large = self.layout.window_bytes // max(1, self.layout.bytes_per_token)
        return max(MIN_SNAPSHOT_SPACING, SNAPSHOT_PAYBACK * tokens_as_large)

    @property
    def disk_backlog(self) -> int:
        """The memory for copies of KV entries that wait to be written to the disk."""
        return DISK_BACKLOG_SNAPSHOTS * self.layout.bytes_for(self.snapshot_spacing) if self.uses_disk else 0

    def layer_activations(self, rows: int) -> int:
        config = self.layout.config
        width = config.experts_per_token * (3 * config.hidden_size + 3 * config.expert_width)
        if self.adapted_experts:  # a LoRA term is as large as the output that it is added to
            width += config.experts_per_token * (config.hidden_size + 2 * config.expert_width)
        return rows * self.layout.itemsize * width

    def _pass_bytes(self, rows: int) -> int:
        """The activations of the layers in flight, and the rows' keys and values in every window."""
        config = self.layout.config
        return self.layers_in_flight * self.layer_activations(rows) + rows * self._entry_bytes * len(config.layers)

    @property
    def _fixed_bytes(self) -> int:
        windows = (1 + SPARE_SNAPSHOTS) * self.layout.window_bytes
        return self.weights + self.working_bytes + self.disk_backlog + windows

    @property
    def _scratch_per_token(self) -> int:
        """Temporary arrays that grow with the context."""
        layout = self.layout
        scratch = self._entry_bytes // 2  # one array is held twice while a cache is grown or moved
        if layout.format:
            scratch = UNPACKED_LAYERS * self._entry_bytes
        if not self.attention_is_fused:
            scratch += MIN_CHUNK * layout.config.heads * mx.float32.size * SCORE_COPIES
        return scratch

    @property
    def _entry_bytes(self) -> int:
        """One token's unquantized keys and values in one layer."""
        return self.layout.values_per_entry * self.layout.itemsize


def draft_head_bytes(config: Config, head_bytes: int) -> int:
    if config.vocab_size <= DRAFT_VOCABULARY:
        return 0
    return head_bytes * DRAFT_VOCABULARY // config.vocab_size
