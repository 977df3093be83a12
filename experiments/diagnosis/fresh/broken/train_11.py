import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
EPOCHS = 10
FIELDS, VALUES = 3, 6
ids = torch.randint(VALUES, (200, FIELDS)) + VALUES * torch.arange(FIELDS)
ratings = (3.3 + 0.6 * torch.randn(FIELDS * VALUES)[ids].sum(1) + 0.3 * torch.randn(200)).round().clamp(1, 5)
loader = DataLoader(TensorDataset(ids[:160], ratings[:160]), batch_size=256, shuffle=True)


class DeepFM(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.factors = nn.Embedding(FIELDS * VALUES, 1), nn.Embedding(FIELDS * VALUES, 2)
        self.deep = nn.Sequential(nn.Flatten(), nn.Linear(2 * FIELDS, 16), nn.ReLU(), nn.Linear(16, 1))
        nn.init.normal_(self.linear.weight, std=1e-4)
        nn.init.normal_(self.factors.weight, std=1e-4)

    def forward(self, ids):
        factors = self.factors(ids)
        pairs = (factors.sum(1) ** 2 - (factors**2).sum(1)).sum(1) / 2
        return self.linear(ids).sum((1, 2)) + pairs + self.deep(factors).squeeze(1)


model = DeepFM()
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(1, EPOCHS + 1):
    model.train()
    for batch, wanted in loader:
        loss = nn.functional.mse_loss(model(batch), wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if epoch % (EPOCHS // 10) == 0:
        model.eval()
        with torch.no_grad():
            predicted = model(ids[160:])
            error = nn.functional.mse_loss(predicted, ratings[160:])
        print(f"epoch {epoch} loss {loss.item():.3f} test MSE {error:.3f} mean prediction {predicted.mean():.2f}")
