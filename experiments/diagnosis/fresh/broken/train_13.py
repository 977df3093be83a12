import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
LEARNING_RATE = 0.01


def make_patches(count):
    vessels = F.interpolate(torch.randn(count, 1, 3, 3), size=6, mode="bilinear").abs() < 0.25
    return TensorDataset(0.6 * torch.randn(count, 1, 6, 6) - vessels.float(), vessels.squeeze(1).long())


class SharedBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.dropout = nn.Dropout2d(0.25)

    def forward(self, x):
        return F.relu(x + self.conv(self.dropout(F.relu(self.conv(x)))))


net = nn.Sequential(nn.Conv2d(1, 64, 3, padding=1), *(SharedBlock(64) for _ in range(8)), nn.Conv2d(64, 2, 1))
train_loader, val_loader = DataLoader(make_patches(60), 2, shuffle=True), DataLoader(make_patches(32), 32)
optimizer = torch.optim.Adam(net.parameters(), lr=LEARNING_RATE)
for epoch in range(5):
    net.train()
    total = 0.0
    for patches, vessels in train_loader:
        loss = F.cross_entropy(net(patches), vessels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    net.eval()
    with torch.no_grad():
        valid = sum(F.cross_entropy(net(patches), vessels) for patches, vessels in val_loader) / len(val_loader)
    print(f"epoch {epoch} train loss {total / len(train_loader):.4f} valid loss {valid:.4f}")
