"""The router in NumPy, in float64. Gradients come from complex steps, not from formulas."""

import numpy as np

SCORES = ["softmax", "sigmoid", "sqrtsoftplus"]
STEP = 1e-30


def _softplus(z):
    tail = np.exp(np.where(z.real > 0, -z, z))
    # NumPy's complex log1p is log(1 + z), which loses a small z.
    small = np.log1p(tail.real) + 1j * tail.imag / (1 + tail.real)
    return np.where(z.real > 0, z, 0) + small


def scores_of(logits, score):
    """Complex, for logits of moderate size."""
    z = logits.astype(complex)
    if score == "softmax":
        powers = np.exp(z - z.real.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)
    return 1 / (1 + np.exp(-z)) if score == "sigmoid" else np.sqrt(_softplus(z))


def choose(logits, top_k, score="softmax", bias=None, num_groups=1, top_groups=None, **options):
    """The ids, and for each token the narrowest relative margin that decided them, ties apart."""
    values = scores_of(logits, score).real + (0 if bias is None else bias)
    margins = np.full(len(values), np.inf)

    def best(among, count):
        order = np.argsort(-among, axis=1, kind="stable")
        ranked = np.take_along_axis(among, order, 1)[:, : count + 1]
        with np.errstate(invalid="ignore"):
            size = np.abs(ranked[:, :-1]) + (0 if bias is None else np.abs(bias).max())
            gaps = -np.diff(ranked, axis=1) / size
        np.minimum(margins, np.where(gaps > 0, gaps, np.inf).min(1, initial=np.inf), out=margins)
        return order[:, :count]

    if top_groups not in (None, num_groups):
        size = values.shape[1] // num_groups
        grouped = np.sort(values.reshape(-1, num_groups, size), axis=2)
        worth = grouped[:, :, -1 if options.get("group_score") == "max" else -2 :].sum(axis=2)
        is_open = np.zeros(worth.shape, bool)
        np.put_along_axis(is_open, best(worth, top_groups), True, 1)
        values = np.where(is_open.repeat(size, axis=1), values, -np.inf)
    return best(values, top_k), margins


def weights_of(logits, ids, score="softmax", renormalize=True, routed_scale=1.0, **_):
    chosen = np.take_along_axis(scores_of(logits, score), ids, 1)
    return routed_scale * chosen / (chosen.sum(axis=1, keepdims=True) if renormalize else 1)


def loss_terms(logits, ids, num_sequences, score="softmax", **_):
    """Each token's part of the balancing loss."""
    num_tokens, num_experts = logits.shape
    slots = ids.reshape(num_sequences, -1)
    load = np.array([np.bincount(one, minlength=num_experts) / one.size for one in slots])
    scores = scores_of(logits, score)
    shares = scores / scores.sum(axis=1, keepdims=True)
    load = load.repeat(num_tokens // num_sequences, axis=0)
    return (shares * load).sum(axis=1) * num_experts / num_tokens


def slope(per_token, logits, direction):
    """The derivative of `per_token(logits)` `[T]` along each token's own `direction`."""
    return per_token(logits + 1j * STEP * direction).imag / STEP


def gradient(per_token, logits, columns=None):
    """The gradient of the sum of `per_token(logits)`, in these columns or in all."""
    experts = np.arange(logits.shape[1])
    columns = experts if columns is None else columns
    return np.stack([slope(per_token, logits, experts == e) for e in columns], axis=1)
