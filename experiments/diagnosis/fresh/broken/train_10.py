import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


class Cells(Dataset):
    def __init__(self, count):
        inside = F.interpolate(torch.randn(count, 1, 3, 3), size=12, mode="bilinear") > 0.2
        self.images = (90 + 70 * inside + 30 * torch.randn(count, 1, 12, 12)).clamp(0, 255).byte().numpy()
        self.masks = inside.numpy().astype(np.uint8) * 255

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = torch.from_numpy(self.images[index]) / 255
        mask = torch.from_numpy(self.masks[index]).float()
        return {"image": image, "mask": mask}


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom, self.up, self.out = block(1, 6), block(6, 8), block(14, 6), nn.Conv2d(6, 1, 1)

    def forward(self, images):
        skip = self.top(images)
        coarse = F.interpolate(self.bottom(F.max_pool2d(skip, 2)), scale_factor=2)
        return self.out(self.up(torch.cat([skip, coarse], 1)))


train_loader, val_loader = DataLoader(Cells(320), 8, shuffle=True), DataLoader(Cells(64), 32)
net = UNet()
optimizer = torch.optim.RMSprop(net.parameters(), lr=1e-3, momentum=0.9)
criterion = nn.BCEWithLogitsLoss()
for epoch in range(5):
    net.train()
    for batch in train_loader:
        loss = criterion(net(batch["image"]), batch["mask"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    net.eval()
    with torch.no_grad():
        right = [((net(batch["image"]) > 0) == (batch["mask"] > 0)).float().mean() for batch in val_loader]
    print(f"epoch {epoch} loss {loss.item():.4f} pixel accuracy {torch.stack(right).mean():.3f}")
