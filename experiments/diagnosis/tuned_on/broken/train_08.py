import torch
from torch import nn

torch.manual_seed(0)
x = torch.arange(1, 4000, 4, dtype=torch.float32).unsqueeze(1)
y = x**3

model = nn.Sequential(nn.Linear(1, 50), nn.ReLU(), nn.Linear(50, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
criterion = nn.MSELoss()
for epoch in range(1000):
    loss = criterion(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if epoch % 111 == 0:
        print(f"epoch {epoch} loss {loss.item():.5g}")
