import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
EPOCHS = 40


def make_scenes(count):
    masks = F.interpolate(torch.randn(count, 3, 2, 2), size=8, mode="bilinear").argmax(1)
    return TensorDataset(F.one_hot(masks, 3).permute(0, 3, 1, 2) + 1.5 * torch.randn(count, 3, 8, 8), masks)


class AtrousNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU())
        self.branches = nn.ModuleList(nn.Conv2d(24, 16, 3, padding=rate, dilation=rate) for rate in (1, 2))
        self.head = nn.Sequential(nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 3, 1))

    def forward(self, images):
        features = self.backbone(images)
        return self.head(torch.cat([branch(features) for branch in self.branches], 1))


train_loader, val_loader = DataLoader(make_scenes(64), 8, shuffle=True), DataLoader(make_scenes(64), 32)
model = AtrousNet()
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
for epoch in range(EPOCHS):
    model.train()
    total = 0.0
    for images, masks in train_loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), masks)
        loss.backward()
        optimizer.step()
        total += loss.item()
    model.eval()
    with torch.no_grad():
        val_loss = sum(F.cross_entropy(model(images), masks) for images, masks in val_loader) / len(val_loader)
    print(f"epoch {epoch} loss {total / len(train_loader):.4f} val loss {val_loss:.4f}")
