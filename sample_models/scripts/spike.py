"""A loss spike to stop at: one row of the dataset has its target in the wrong unit.

tdebug run --catch loss-spike --keep-every 20
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
houses = torch.randn(4800, 8)
prices = houses[:, :4].sum(1, keepdim=True) + 0.2 * torch.randn(4800, 1)
prices[1234] = 1000.0
loader = DataLoader(TensorDataset(houses, prices), 32, shuffle=True, generator=torch.Generator().manual_seed(1))

model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
for features, wanted in loader:
    loss = nn.functional.mse_loss(model(features), wanted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("the model has learned" if loss < 0.5 else "the model is ruined", f"(last loss {loss:.3g})")
