"""A layer's output and losses on a padded batch, in NumPy float64, which never sees the padding."""

import numpy as np

import paddle_moe_dispatch as pmd
from support import fused_case, paddle
from support import router_reference as routing
from support.arrays import tensor

H, INNER, E, K = 6, 4, 4, 2
KINDS = [pmd.MoELayer, pmd.FusedMoE]


def make(kind, top_k=K, **options):
    """In float64, and the same on any number of ranks."""
    paddle.seed(3)
    layer = kind(H, INNER, E, top_k, **options)
    layer.to(dtype="float64")
    return layer


def identity_layer(kind, num_experts, top_k=1, **options):
    """Its logits are its input."""
    layer = kind(num_experts, 2, num_experts, top_k, renormalize=False, **options)
    layer.router.weight.set_value(np.eye(num_experts, dtype=np.float32))
    return layer


def losses(logits, top_k=K, score="softmax", **_):
    """The balancing loss and the z-loss of one run of real tokens."""
    if not len(logits):
        return 0.0, 0.0
    ids, _ = routing.choose(logits, top_k, score)
    balancing = routing.loss_terms(logits, ids, 1, score).real.sum()
    return balancing, np.square(np.log(np.exp(logits).sum(axis=1))).mean()


def forward(state, x, mask, options, top_k=K):
    """The output, the two losses, and the ids of the real tokens."""
    out, logits = np.zeros(x.shape), np.where(mask[..., None], x, 0) @ state["router.weight"]
    aux_loss, z_loss = losses(logits[mask], top_k, **options)
    if options.get("aux_loss_per_sequence") and mask.any():
        runs = [one[real] for one, real in zip(logits, mask) if real.any()]
        aux_loss = np.mean([losses(one, top_k, **options)[0] for one in runs])
    if not options.get("expert_choice"):
        out[mask], _, ids = fused_case.forward(state, x[mask], top_k, options)
        return out, aux_loss, z_loss, ids
    for b, real in enumerate(mask):
        out[b, real] = fused_case.forward(state, x[b, real], top_k, options)[0]
    return out, None, z_loss, None


def padded_step(layer, x, grad, mask, seq_lens=None):
    """`fused_case.step`, with NaN on padding in `x` and in the output's gradient."""
    x, grad = (np.where(mask[..., None], one, np.nan) for one in (x, grad))
    padding = {"mask": tensor(mask)} if seq_lens is None else {"seq_lens": seq_lens}
    return fused_case.step(layer, x, grad, lambda leaf: layer(leaf, **padding))


def assert_gradients(rng, found, state, total):
    """Each gradient in `found` gives the slope of `total(state)` in a random direction."""
    for name in sorted(found.keys() - {"out"}):
        step = 1e-6 * rng.normal(size=found[name].shape)
        up, down = (total(state | {name: state[name] + sign * step}) for sign in (1, -1))
        slope = (found[name] * step).sum()
        noise = 1e-12 * (1 + np.linalg.norm(found[name]))  # Paddle 3 rounds some to float32
        np.testing.assert_allclose(slope, (up - down) / 2, 1e-6, noise, False, name)


def scaler_at(scale):
    """A `GradScaler` that is on, as on the CPU it otherwise never is."""
    if paddle.get_device() != "cpu":
        return paddle.amp.GradScaler(init_loss_scaling=float(scale))
    scaler = paddle.amp.GradScaler(enable=False)
    scaler._enable, scaler._scale = True, tensor(np.array([scale], np.float32))
    return scaler
