"""Small blocks with the names and attributes of PaddleFormers', for where that is not installed.

Unpatched, each runs every expert on every token, which makes it its own reference.
"""

from functools import partial
from types import SimpleNamespace

from support import paddle

nn, F = paddle.nn, paddle.nn.functional
H, INNER, E, K = 16, 8, 4, 2


class MLP(nn.Layer):
    gate_up_proj_name, fuse_swiglu = "up_gate_proj", False

    def __init__(self, fuse_up_gate=True, bias=False):
        super().__init__()
        self.fuse_up_gate, self.act_fn = fuse_up_gate, nn.Silu()
        linear = partial(nn.Linear, bias_attr=None if bias else False)
        if fuse_up_gate:
            self.up_gate_proj = linear(H, 2 * INNER)
        else:
            self.gate_proj, self.up_proj = linear(H, INNER), linear(H, INNER)
        self.down_proj = linear(INNER, H)

    def forward(self, x):
        if self.fuse_up_gate:
            gate, up = self.up_gate_proj(x).chunk(2, -1)
        else:
            gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(self.act_fn(gate) * up)


def route(logits):
    """The ids and weights `[T, K]`, and the weights again as `[T, E]`."""
    scores = F.softmax(logits)
    ids = scores.detach().topk(K)[1]
    return ids, scores.take_along_axis(ids, 1), scores * F.one_hot(ids, E).sum(1)


def weighted_sum(outputs, scores):
    return sum(one * scores[:, index : index + 1] for index, one in enumerate(outputs))


class _Listed(nn.Layer):
    fd_fallback = False

    def __init__(self, **options):
        super().__init__()
        self.gate = nn.Linear(H, E, bias_attr=False)
        self.experts = nn.LayerList([MLP(**options) for _ in range(E)])

    def forward(self, x):
        rows = x.reshape([-1, x.shape[-1]])
        ids, weights, scores = route(self.gate(rows))
        if self.fd_fallback:
            return self.experts(rows, ids, weights).reshape(x.shape)
        return weighted_sum([one(rows) for one in self.experts], scores).reshape(x.shape)


class Qwen3MoeSparseMoeBlock(_Listed):
    pass


class DeepseekV3MoE(_Listed):
    def __init__(self):
        super().__init__(fuse_up_gate=False, bias=True)


class GptOssExperts(nn.Layer):
    num_experts, alpha, limit = E, 1.702, 0.5

    def __init__(self):
        super().__init__()
        self.act_fn = nn.Silu()
        self.gate_up_proj = self.create_parameter([E, H, 2 * INNER])
        self.gate_up_proj_bias = self.create_parameter([E, 2 * INNER])
        self.down_proj = self.create_parameter([E, INNER, H])
        self.down_proj_bias = self.create_parameter([E, H])

    def forward(self, x, router_indices, routing_weights):
        rows, outputs = x.reshape([-1, H]), []
        for first, first_bias, down, down_bias in zip(*(one.unbind() for one in self.parameters())):
            both = rows @ first + first_bias
            gate, up = (both.index_select(paddle.arange(at, 2 * INNER, 2), 1) for at in (0, 1))
            gate, up = gate.clip(max=self.limit), up.clip(-self.limit, self.limit)
            outputs.append((gate * F.sigmoid(gate * self.alpha) * (up + 1)) @ down + down_bias)
        return weighted_sum(outputs, routing_weights).reshape(x.shape)


class GptOssMLP(nn.Layer):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(H, E), GptOssExperts()

    def forward(self, x):
        ids, _, scores = route(self.router(x.reshape([-1, x.shape[-1]])))
        return self.experts(x, router_indices=ids, routing_weights=scores)


class _ErnieGate(nn.Linear):
    use_multimodel_experts = use_token_type_bias = global_aux_loss = norm_gate_logits = False
    config = SimpleNamespace(router_z_loss_coef=0, moe_orthogonal_loss_lambda=0)
    cap, act, router_aux_loss_coef = (1,), staticmethod(F.softmax), (0.0,)

    def forward(self, x, transform_weight=False):
        return super().forward(x), 3, paddle.zeros([1])


class Ernie4_5_MoeSparseMoeBlock(_Listed):
    """An expert takes three slots: first choices before second ones, and then by token."""

    multimodal_experts = enable_reverse_token_drop = group_experts = use_correction_bias = False
    output_postprocess = moe_statics = shared_experts = group = None
    world_size, rank, k, use_padding = 1, 0, K, True

    def __init__(self):
        super().__init__()
        self.gate = _ErnieGate(H, E)

    def forward(self, x):
        rows = x.reshape([-1, H])
        logits, capacity, _ = self.gate(rows)
        ids, _, scores = route(logits)
        queues, is_kept = [[] for _ in range(E)], [[0.0] * E for _ in range(len(rows))]
        for column in ids.numpy().T:
            for token, expert in enumerate(column):
                queues[expert].append(token)
                is_kept[token][expert] = float(len(queues[expert]) <= capacity)
        scores = scores * paddle.to_tensor(is_kept)
        return (weighted_sum([one(rows) for one in self.experts], scores).reshape(x.shape),)


BLOCKS = [Qwen3MoeSparseMoeBlock, DeepseekV3MoE, GptOssMLP, Ernie4_5_MoeSparseMoeBlock]
