import torch
import torch.nn.functional as F
from sklearn.datasets import make_friedman1
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
X, y = make_friedman1(800, n_features=6, noise=0.5, random_state=0)
parts = train_test_split(scale(X), scale(y)[:, None], random_state=0)
X_train, X_test, y_train, y_test = (torch.tensor(part, dtype=torch.float32) for part in parts)


class BayesianLinear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.mu = nn.Parameter(0.1 * torch.randn(outputs, inputs))
        self.rho = nn.Parameter(torch.full((outputs, inputs), -5.0))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return F.linear(x, self.mu + F.softplus(self.rho) * torch.randn_like(self.mu), self.bias)

    def kl(self):
        sigma = F.softplus(self.rho)
        return (0.5 * (sigma**2 + self.mu**2 - 1) - sigma.log()).mean()


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = BayesianLinear(6, 128)
        self.second = BayesianLinear(128, 1)

    def forward(self, x):
        return self.second(self.first(x))


model = Regressor()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
criterion = nn.MSELoss()
loader = DataLoader(TensorDataset(X_train, y_train), batch_size=32, shuffle=True)
for epoch in range(30):
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss = criterion(model(inputs), targets) + (model.first.kl() + model.second.kl()) / len(X_train)
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        mean = torch.stack([model(X_test) for _ in range(5)]).mean(0)
    print(f"epoch {epoch} loss {loss.item():.4f} test mse {criterion(mean, y_test):.4f}")
