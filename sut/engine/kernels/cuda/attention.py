"""Paged attention in Triton: RoPE with the KV write, then one kernel for prefill and for decode."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sut.engine.kernels import AttentionSpec, CacheGroup, Norm
from sut.engine.kernels.cuda.metadata import PAGE_TOKENS, TILE_FIELDS, AttentionMetadata, Bucket
from sut.engine.kernels.cuda.rows import FP8, FP8_MAX, TILE_VALUES, Operand, inverse_rms, largest, load_scaled

PAGE = tl.constexpr(PAGE_TOKENS)
FIELDS = tl.constexpr(TILE_FIELDS)
MOST_SPLITS = tl.constexpr(32)
# A softmax's running maximum starts here. From -inf, a row that has seen no key would compute inf - inf.
NO_SCORE = tl.constexpr(-1e30)
# Contexts are split until each multiprocessor has about this many programs to hide its loads behind.
PROGRAMS_PER_PROCESSOR = 4
LEAST_DOT = 16  # tl.dot's smallest side


class LayerCache(NamedTuple):
    vectors: Tensor  # [page, KV head, key or value, token, dimension], unless values are transposed
    sizes: Tensor | None  # in FP8, each vector's largest magnitude


@triton.jit(do_not_specialize=["rows"])
def _rope_and_write(
    qkv: tl.tensor,
    row_scales: tl.tensor,
    channel_scales: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    sizes: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    epsilon: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    VECTORS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # A vector is one head of one row: a query, a key or a value. RoPE pairs its low and high halves.
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    row = vector // (HEADS + 2 * KV_HEADS)
    head = vector % (HEADS + 2 * KV_HEADS)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    column = tl.arange(0, COLUMNS)[None, :]
    slot = tl.load(slots + row, row < rows, other=-1)
    inside = (slot >= 0) & (column < HALF)

    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * 2 * HALF
    channel = head * (2 * HALF) + column
    low = load_scaled(qkv, row_scales, channel_scales, row, channel, slot >= 0, column < HALF, WIDTH)
    high = load_scaled(qkv, row_scales, channel_scales, row, channel + HALF, slot >= 0, column < HALF, WIDTH)
    if query_gain is not None:
        factor = inverse_rms(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF), epsilon)
        low = tl.where(is_value, low, low * factor * _gains(query_gain, key_gain, is_query, column, HALF))
        high_gains = _gains(query_gain + HALF, key_gain + HALF, is_query, column, HALF)
        high = tl.where(is_value, high, high * factor * high_gains)
    angles = rotary + tl.load(positions + row, row < rows, other=0) * (2 * HALF) + column
    cos = tl.load(angles, inside & ~is_value, other=1.0)
    sin = tl.load(angles + HALF, inside & ~is_value, other=0.0)
    low, high = low * cos - high * sin, high * cos + low * sin

    query = queries + (row * HEADS + head) * (2 * HALF) + column
    tl.store(query, low, inside & is_query)
    tl.store(query + HALF, high, inside & is_query)

    page_head = (slot // PAGE).to(tl.int64) * KV_HEADS + (head - HEADS) % KV_HEADS
    place = (page_head * 2 + is_value.to(tl.int64)) * PAGE + slot % PAGE
    if sizes is not None:
        size = largest(tl.maximum(tl.abs(low), tl.abs(high)))
        low *= FP8_MAX / size
        high *= FP8_MAX / size
        if TRANSPOSED:  # unwritten values are read too, so a NaN moves to the size, which is not
            size += 0 * tl.sum(low + high, 1, keep_dims=True)
            low, high = tl.where(low == low, low, 0.0), tl.where(high == high, high, 0.0)
        tl.store(sizes + place, size, (slot >= 0) & ~is_query)
    by_token = inside & ~is_query
    if TRANSPOSED:
        by_token &= ~is_value
        across = cache + (page_head * 2 + 1) * (PAGE * 2 * HALF) + slot % PAGE + column * PAGE
        tl.store(across, low, inside & is_value)
        tl.store(across + HALF * PAGE, high, inside & is_value)
    target = cache + place * (2 * HALF) + column
    tl.store(target, low, by_token)
    tl.store(target + HALF, high, by_token)


@triton.jit
def _gains(
    query_gain: tl.tensor, key_gain: tl.tensor, is_query: tl.tensor, column: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    of_query = tl.load(query_gain + column, column < HALF, other=0.0)
    return tl.where(is_query, of_query, tl.load(key_gain + column, column < HALF, other=0.0))


@triton.jit
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    sizes: tl.tensor,
    block_tables: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    output: tl.tensor,
    parts: tl.tensor,
    part_scores: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE_BLOCKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # A program's queries are a tile's tokens times the heads that share one KV head, so keys are read once.
    kv_head = tl.program_id(0)
    token = tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    column = tl.arange(0, COLUMNS)[None, :]
    # A graph fixes the grid, while the number of tiles changes from step to step.
    for tile in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        vector = (tl.load(tiles + tile * FIELDS) + token) * (GROUP * KV_HEADS) + head
        remaining = tl.load(tiles + tile * FIELDS + 1)
        tokens = tl.minimum(remaining, QUERIES // GROUP)
        start = tl.load(tiles + tile * FIELDS + 2)
        end = start + (tokens if CAUSAL else remaining)
        block_table = block_tables + tl.load(tiles + tile * FIELDS + 3)
        inside = (token < tokens)[:, None] & (column < HEAD_DIM)
        query = tl.load(queries + vector[:, None] * HEAD_DIM + column, inside, other=0.0)

        first_block = 0
        if WINDOW is not None:
            first_block = tl.maximum(start + 1 - WINDOW, 0) // KEYS
        end_block = tl.cdiv(end, KEYS)
        if parts is not None:
            share = tl.cdiv(end_block - first_block, tl.num_programs(2))
            first_block += tl.program_id(2) * share
            end_block = tl.minimum(end_block, first_block + share)

        top = tl.full([QUERIES], NO_SCORE, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        mixed = tl.zeros([QUERIES, COLUMNS], tl.float32)
        for block in range(first_block, end_block):
            page = tl.load(block_table + block // PAGE_BLOCKS).to(tl.int64)
            place = (page * KV_HEADS + kv_head) * (2 * PAGE) + block % PAGE_BLOCKS * KEYS
            key = tl.arange(0, KEYS)
            # The rest of a page holds whatever was there before, and zero times a NaN is a NaN.
            written = block * KEYS + key < end
            stored = cache + place * HEAD_DIM + (key[:, None] * HEAD_DIM + column)
            readable = written[:, None] & (column < HEAD_DIM)
            keys = tl.load(stored, readable, other=0.0).to(query.dtype)
            if TRANSPOSED:  # a mask along the tokens would cut the loads into single bytes
                dimension = tl.arange(0, COLUMNS)[:, None]
                across = cache + ((page * KV_HEADS + kv_head) * 2 + 1) * (PAGE * HEAD_DIM)
                across += dimension * PAGE + (block % PAGE_BLOCKS * KEYS + key)[None, :]
                values = tl.trans(tl.load(across, dimension < HEAD_DIM, other=0.0).to(query.dtype))
            else:
                values = tl.load(stored + PAGE * HEAD_DIM, readable, other=0.0).to(query.dtype)

            scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if sizes is not None:
                scores *= (tl.load(sizes + place + key, written, other=0.0) * (SCALE / FP8_MAX))[None, :]
            else:
                scores *= SCALE
            position = (start - block * KEYS + token)[:, None]
            visible = key[None, :] <= position if CAUSAL else written[None, :]
            if WINDOW is not None:
                visible &= key[None, :] > position - WINDOW
            scores = tl.where(visible, scores, -float("inf"))

            new_top = tl.maximum(top, tl.max(scores, 1))
            weights = tl.exp2(scores - new_top[:, None])
            fading = tl.exp2(top - new_top)
            top = new_top
            total = total * fading + tl.sum(weights, 1)
            if sizes is not None:  # FP8_MAX is divided out later, or float16 would lose the small weights
                weights *= tl.load(sizes + place + PAGE + key, written, other=0.0)[None, :]
            mixed = tl.dot(weights.to(query.dtype), values, mixed * fading[:, None], input_precision="ieee")

        if sizes is not None:
            mixed *= 1 / FP8_MAX
        mixed *= (1 / tl.where(total == 0, 1.0, total))[:, None]  # a split may have had no keys
        if parts is not None:
            part = (tile * (GROUP * KV_HEADS) + head) * tl.num_programs(2) + tl.program_id(2)
            tl.store(parts + part[:, None] * HEAD_DIM + column, mixed, inside)
            tl.store(part_scores + part, top + tl.log2(tl.maximum(total, 1.0)), token < tokens)
        else:
            tl.store(output + vector[:, None] * HEAD_DIM + column, mixed, inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    part_scores: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    tile = tl.program_id(1)
    if tile < tl.load(count):
        split = tl.arange(0, MOST_SPLITS)
        column = tl.arange(0, COLUMNS)
        part = (tile * HEADS + head) * splits + split
        scores = tl.load(part_scores + part, split < splits, other=NO_SCORE)
        weights = tl.exp2(scores - tl.max(scores, 0))
        inside = (split < splits)[:, None] & (column < HEAD_DIM)[None, :]
        values = tl.load(parts + part[:, None] * HEAD_DIM + column[None, :], inside, other=0.0)
        mixed = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
        vector = tl.load(tiles + tile * FIELDS) * HEADS + head
        tl.store(output + vector * HEAD_DIM + column, mixed, column < HEAD_DIM)


class Attention:
    """The KV cache of every layer, and the sizes at which the kernels run on it."""

    def __init__(
        self,
        cache: CacheGroup,
        causal: bool,
        dtype: torch.dtype,
        device: torch.device,
        processors: int,
        transposed: bool,
    ) -> None:
        """With `transposed`, which needs FP8, a page holds its values as [dimension, token]."""
        self._transposed = transposed
        self._cache, self._dtype, self._processors = cache, dtype, processors
        self._rotary, self._causal = cache.rotary.to(device), causal
        self.layers: dict[int, LayerCache] = {}
        # FP8 widens to float16 with one instruction for two values, and to bfloat16 only by way of that.
        self._query_dtype = torch.float16 if dtype == FP8 else dtype
        self._group = cache.heads // cache.kv_heads
        self._columns = max(LEAST_DOT, triton.next_power_of_2(cache.head_dim))
        # 128 queries by 64 keys for the usual head, and fewer of larger ones, to stay within shared memory.
        head_bytes = self._columns * self._query_dtype.itemsize
        self._keys = min(PAGE_TOKENS, 16384 // head_bytes)
        self._decode_queries = max(LEAST_DOT, triton.next_power_of_2(self._group))
        usual = head_bytes <= 256 and dtype != torch.float32
        self._prefill_queries = max(self._decode_queries, 128 if usual else 32)
        self.tile_tokens = self._prefill_queries // self._group

    def splits(self, sequences: int) -> int:
        """The parts into which each decoding sequence's context is cut."""
        wanted = PROGRAMS_PER_PROCESSOR * self._processors // (sequences * self._cache.kv_heads)
        return min(max(wanted, 1), MOST_SPLITS.value)

    def __call__(
        self, qkv: Operand, metadata: AttentionMetadata, bucket: Bucket, spec: AttentionSpec
    ) -> Tensor:
        cache, stored, window = self._cache, self._layer(spec.layer), spec.window
        output = qkv.values.new_empty((len(qkv.values), cache.heads * cache.head_dim))
        queries = self.write(spec.layer, qkv, metadata, spec.query_norm, spec.key_norm)

        def attend(grid: tuple[int, int], size: int, *arguments: Tensor | None) -> None:
            _attend[(cache.kv_heads, *grid)](
                *(queries, *stored, metadata.block_tables, *arguments),
                SCALE=math.log2(math.e) / math.sqrt(cache.head_dim),
                WINDOW=window if window and window < len(self._rotary) else None,
                CAUSAL=self._causal,
                TRANSPOSED=self._transposed,
                GROUP=self._group,
                KV_HEADS=cache.kv_heads,
                HEAD_DIM=cache.head_dim,
                QUERIES=size,
                KEYS=self._keys,
                PAGE_BLOCKS=PAGE_TOKENS // self._keys,
                COLUMNS=self._columns,
                num_warps=8 if size >= 128 else 4,
                # A page's number and then its keys are loaded, and each takes half of the stages. With
                # fewer than five, the next block of keys would not load while this one is multiplied.
                num_stages=5,
                # Widening FP8 would take enough registers to leave room for two programs in place of three.
                maxnreg=168 if self._dtype == FP8 and size * self._columns <= 2048 else None,
            )

        if bucket.prefills:
            tiles = triton.cdiv(bucket.rows, self.tile_tokens) + 8  # each chunk may end in a short one
            attend(
                (tiles, 1),
                self._prefill_queries,
                metadata.prefill_tiles,
                metadata.prefill_count,
                output,
                None,
                None,
            )
        decoding, splits = (metadata.decode_tiles, metadata.decode_count), self.splits(bucket.sequences)
        if splits == 1:
            attend((bucket.sequences, 1), self._decode_queries, *decoding, output, None, None)
            return output
        parts = output.new_empty((bucket.sequences, cache.heads, splits, cache.head_dim), dtype=torch.float32)
        scores = parts.new_empty(parts.shape[:-1])
        attend((bucket.sequences, splits), self._decode_queries, *decoding, None, parts, scores)
        _merge[(cache.heads, bucket.sequences)](
            *(parts, scores, *decoding, output, splits),
            HEADS=cache.heads,
            HEAD_DIM=cache.head_dim,
            COLUMNS=self._columns,
        )
        return output

    def _layer(self, layer: int) -> LayerCache:
        if layer not in self.layers:
            vectors = (self._cache.pages, self._cache.kv_heads, 2, PAGE_TOKENS)
            allocate = self._rotary.new_zeros if self._transposed else self._rotary.new_empty
            stored = allocate((*vectors, self._cache.head_dim), dtype=self._dtype)
            sizes = self._rotary.new_empty(vectors) if self._dtype == FP8 else None
            self.layers[layer] = LayerCache(stored, sizes)
        return self.layers[layer]

    def write(
        self,
        layer: int,
        qkv: Operand,
        metadata: AttentionMetadata,
        query_norm: Norm | None,
        key_norm: Norm | None,
    ) -> Tensor:
        """Stores the keys and values, and returns the queries. `qkv` may have none."""
        cache, stored, (rows, width) = self._cache, self._layer(layer), qkv.values.shape
        queries = qkv.values.new_empty((rows, cache.heads, cache.head_dim), dtype=self._query_dtype)
        norms: tuple[Tensor | None, Tensor | None, float] = (None, None, 0.0)
        if query_norm and key_norm:
            norms = (query_norm.gain, key_norm.gain, float(key_norm.epsilon))
        vectors = TILE_VALUES // self._columns
        _rope_and_write[(triton.cdiv(rows * width // cache.head_dim, vectors),)](
            *(*qkv, queries, *stored, self._rotary, metadata.positions, metadata.slots, *norms, rows),
            HEADS=width // cache.head_dim - 2 * cache.kv_heads,
            KV_HEADS=cache.kv_heads,
            HALF=cache.head_dim // 2,
            TRANSPOSED=self._transposed,
            VECTORS=vectors,
            COLUMNS=self._columns // 2,
            num_warps=8,
        )
        return queries
