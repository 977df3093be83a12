from itertools import pairwise

import torch
from torch import nn

torch.manual_seed(0)
x = 4 * torch.rand(1024, 1) - 2
y = torch.sin(4 * x) / (1 + x**2) + 0.05 * torch.randn(1024, 1)
x, y = x.numpy(), y.numpy()


class DenseLayer(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.w = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.b = nn.Parameter(torch.zeros(1, outputs))

    def forward(self, x):
        x = torch.tensor(x)
        return x @ self.w + self.b


class DenseRegression(nn.Module):
    def __init__(self, dims):
        super().__init__()
        self.layers = nn.ModuleList(DenseLayer(*pair) for pair in pairwise(dims))
        self.log_scale = nn.Parameter(torch.zeros(1, 1))

    def forward(self, x):
        x = torch.tensor(x)
        for layer in self.layers[:-1]:
            x = layer(x).relu()
        return torch.distributions.Normal(self.layers[-1](x), self.log_scale.exp())


model = DenseRegression([1, 32, 32, 1])
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(80):
    for rows in torch.randperm(len(x)).view(-1, 128).numpy():
        optimizer.zero_grad()
        loss = -model(x[rows]).log_prob(torch.tensor(y[rows])).mean()
        loss.backward()
        optimizer.step()
    if epoch % 10 == 9:
        print(f"epoch {epoch} negative log likelihood {loss.item():.4f}")
