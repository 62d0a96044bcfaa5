"""Put `MoELayer` in a model of your own, and train it to add digits."""

import torch
from torch import nn

import megafp4 as mf
from megafp4.moe import MoELayer


class Adder(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.digits = nn.Embedding(10, width // 2)
        self.moe = MoELayer(width, 128, num_experts=4, top_k=2, recipe="search", name="moe")
        self.head = nn.Linear(width, 19)

    def forward(self, pairs: torch.Tensor) -> torch.Tensor:
        x = self.digits(pairs).flatten(1)
        return self.head(x + self.moe(x))


torch.manual_seed(0)
mf.manual_seed(0)
model = Adder()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
pairs = torch.cartesian_prod(torch.arange(10), torch.arange(10))

for step in range(100):
    with mf.step(step):
        # The backward pass adds the load-balancing loss by itself.
        nn.functional.cross_entropy(model(pairs), pairs.sum(1)).backward()
    optimizer.step()
    optimizer.zero_grad()

print(f"right answers: {(model(pairs).argmax(1) == pairs.sum(1)).sum()} of {len(pairs)}")
