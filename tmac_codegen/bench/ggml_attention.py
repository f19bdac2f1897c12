"""FLASH_ATTN_EXT in either peer's libggml, on a cache that lies as llama.cpp's does."""

import numpy as np

from ..devices.process import Block
from ..runtime.attention import Call
from .ggml import TYPE_IDS, Ggml, Graph

_ROOM = 1 << 22  # in a context, for what describes its tensors and its graph
_MASK_TOKENS = 64  # some versions want a mask of whole multiples of this


class AttentionGraph(Graph):
    """One node for each copy of the cache, of one sequence with a mask."""

    def __init__(self, ggml: Ggml, call: Call, copies: int) -> None:
        super().__init__(ggml, (call.shape[0], int(np.prod(call.shape[1:]))))
        assert call.mask is not None
        process, self.nbytes = ggml.process, call.k.nbytes + call.v.nbytes
        mask = np.pad(call.mask[0, :, 0], ((0, -call.shape[0] % _MASK_TOKENS), (0, 0)), constant_values=-np.inf)
        room = copies * (self.nbytes + 4 * int(np.prod(call.shape)) + 4096) + call.q.nbytes + mask.nbytes + _ROOM
        context = self.context(room, with_data=True)

        def by_heads(type: str, size: int, shape: tuple[int, ...], data: Block) -> int:
            by_tokens = self.tensor(context, TYPE_IDS[type], (size, shape[2], shape[1]), data)
            return ggml("permute", context, by_tokens, 0, 2, 1, 3)

        keys, values = call.cache.keys, call.cache.values
        q = by_heads("F32", keys.size, call.q.shape, process.holding(call.q[0]))
        bias = self.tensor(context, TYPE_IDS["F16"], (mask.shape[1], len(mask), 1), process.holding(mask))
        k_data, v_data, scale = map(process.holding, (call.k[0], call.v[0], np.array([call.scale], np.float32)))
        self.graph = ggml("new_graph_custom", context, 4 * copies + 8, False)
        for _ in range(copies):
            k = by_heads(keys.type, keys.size, call.k.shape, k_data)
            v = by_heads(values.type, values.size, call.v.shape, v_data)
            operands = context, q, k, v, bias, scale
            self.result = process.call(ggml.adapter("attend"), ggml.address("flash_attn_ext"), *operands)
            ggml("build_forward_expand", self.graph, self.result)
