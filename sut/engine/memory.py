"""Whether the weights and the KV cache fit. `sut check` and loading ask the same questions."""

from qsl import InputError
from sut.engine.cache import LayerGroup
from sut.engine.config import NativeConfig
from sut.engine.models.config import ModelConfig
from sut.engine.states import SHARING_SLOTS

MIB, GIB = 2**20, 2**30
KEPT_SEQUENCES = 256  # of the longest, for which a prefix cache has room if memory allows


def require_weights(config: NativeConfig, model: ModelConfig, free: int) -> int:
    """Returns the bytes that will be left."""
    device, draft = config.device, config.draft.weight_bytes(config.device) if config.draft else 0
    if (needed := device.weight_bytes(model, config.dtype) + draft) > free:
        smaller = [
            each for each in device.quantised_dtypes if device.weight_bytes(model, each) + draft < needed
        ]
        dtypes = "".join(f"--dtype {each} or " for each in smaller if device.multiplies(each))
        raise InputError(
            f"In {config.dtype} the weights{' and draft' * bool(draft)} need {needed / GIB:.1f} GiB, and "
            f"{free / GIB:.1f} GiB are free. Use {dtypes}a smaller model{device.advice_for_large_models}."
        )
    return free - needed


def _least_groups(config: NativeConfig) -> list[LayerGroup]:
    """With pages for the longest sample. A window has a group if such a sample would give any back."""
    device, model, tokens = config.device, config.model, config.device.page_tokens
    sizes = {layer: device.page_bytes(model.of_layer(layer), config.kv_dtype) for layer in model.kv_layers}
    windowed = []
    for window in dict.fromkeys(model.windows):
        if window and window < config.longest - 2 * tokens and device.recycles_windows:
            own = {layer: size for layer, size in sizes.items() if model.layer_kinds[layer].window == window}
            windowed.append(LayerGroup(-(-window // tokens) + 1, window, tuple(own), sum(own.values())))
    every = sum(sizes.values()) + (config.draft.page_bytes(device) if config.draft else 0)
    rest = every - sum(group.page_bytes for group in windowed)
    return [LayerGroup(-(-config.longest // tokens), page_bytes=rest), *windowed]


def _least_states(config: NativeConfig) -> LayerGroup:
    """It takes no bytes if no layer is recurrent."""
    drafts = config.block_size - 1
    size = config.device.state_bytes(config.model, drafts)
    return LayerGroup(
        SHARING_SLOTS if config.prefix_cache else 1, page_bytes=size, recurrent=True, drafts=drafts
    )


def kv_pages(config: NativeConfig, free: int) -> list[LayerGroup]:
    """The size of the KV cache, given the bytes that are free once the weights are loaded."""
    device, groups, states = config.device, _least_groups(config), _least_states(config)
    sampled_rows = min(config.batch_size * config.block_size, config.step_tokens)
    largest = config.step_tokens, sampled_rows, config.greedy
    spare = free - device.working_bytes(config.model, config.dtype, *largest)
    spare -= config.draft.working_bytes(device, *largest) if config.draft else 0
    models = config.model, config.draft and config.draft.model
    spare -= sum(model.rotary_bytes(config.longest) for model in models if model)
    kv_bytes = int(min(device.kv_share * max(spare, 0), config.kv_limit))
    if kv_bytes < (needed := sum(group.pages * group.page_bytes for group in (*groups, states))):
        capped = config.kv_limit < needed
        limit, room = ("--kv-memory allows", "raise that") if capped else ("there is room for", "free memory")
        raise InputError(
            f"The longest sample ({config.longest:,} tokens with its output) needs {needed / MIB:,.1f} MiB "
            f"of KV cache, and {limit} {kv_bytes / MIB:,.1f} MiB. Lower {config.length_flags}, or {room}."
        )
    left = kv_bytes - needed
    if size := states.page_bytes:
        # States get half, or as much as lets the most of the longest samples run.
        longest = needed - (states.pages - 1) * size
        useful = config.batch_size + SHARING_SLOTS + 2 * KEPT_SEQUENCES * config.prefix_cache
        slots = min(useful, states.pages + max(left // 2 // size, left // longest))
        states, left = states._replace(pages=slots), left - (slots - states.pages) * size
    # Short sequences hold as many pages in one group as in another. The first group takes what is left.
    even = kv_bytes // max(sum(group.page_bytes for group in groups), 1)
    step = -(-config.step_tokens // device.page_tokens)
    for index, (least, window, _, size, *_) in reversed(list(enumerate(groups))):
        useful = (least + 1) * max(config.batch_size, KEPT_SEQUENCES * config.prefix_cache)
        pages = max(min(useful + step, even), least) if window else useful
        pages = min(pages, least + left // size) if size else pages
        groups[index], left = groups[index]._replace(pages=pages), left - (pages - least) * size
    return [*groups, states] if states.page_bytes else groups
