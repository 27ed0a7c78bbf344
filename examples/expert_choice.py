"""Expert-choice routing through permute, the experts and unpermute, trained for a few steps."""

from __future__ import annotations

import paddle

import paddle_moe_dispatch as pmd

BATCH, SEQ_LEN, HIDDEN, EXPERTS, CAPACITY = 4, 32, 16, 4, 16


class ExpertChoiceBlock(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.router = paddle.nn.Linear(HIDDEN, EXPERTS, bias_attr=False)
        self.experts = self.create_parameter([EXPERTS, HIDDEN, HIDDEN])

    def forward(self, x: paddle.Tensor, seq_lens: paddle.Tensor) -> paddle.Tensor:
        expert_idx, weights = pmd.expert_choice_route(self.router(x), CAPACITY, seq_lens)
        # Every expert gets the same number of rows, so all of them run as one batched product.
        route = pmd.routemap_digest(
            expert_idx, EXPERTS, capacity=BATCH * CAPACITY, pad_to_capacity=True
        )
        tokens = x.flatten(0, 1)
        rows = pmd.permute(tokens, route).reshape([EXPERTS, -1, HIDDEN])
        results = paddle.bmm(rows, self.experts).flatten(0, 1)
        return pmd.unpermute(results, route, weights, residual=tokens).reshape(x.shape)


def main() -> None:
    paddle.seed(0)
    block = ExpertChoiceBlock()
    optimizer = paddle.optimizer.Adam(0.02, parameters=block.parameters())
    x, seq_lens = paddle.randn([BATCH, SEQ_LEN, HIDDEN]), paddle.to_tensor([32, 20, 9, 27])
    is_real = (paddle.arange(SEQ_LEN) < seq_lens[:, None]).astype("float32")[..., None]
    for step in range(61):
        loss = ((block(x, seq_lens) - x.flip(-1)) ** 2 * is_real).sum() / is_real.sum()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if step % 20 == 0:
            print(f"step {step}: loss {float(loss):.3f}")


if __name__ == "__main__":
    main()
