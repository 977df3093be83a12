import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


def make_photos(count):
    cars = (F.interpolate(torch.randn(count, 1, 3, 3), size=12, mode="bilinear") > 0.3).float()
    return TensorDataset(0.4 + 0.15 * cars + 0.1 * torch.randn(count, 3, 12, 12), cars)


def evaluate(net, loader):
    net.eval()
    overlap = area = 0
    with torch.no_grad():
        for photos, masks in loader:
            found = net(photos) > 0
            overlap += (found * masks).sum()
            area += found.sum() + masks.sum()
    return 2 * overlap / area


layers = []
for inputs in (3, 8, 8, 8):
    layers += [nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()]
net = nn.Sequential(*layers, nn.Conv2d(8, 1, 1))
train_loader, val_loader = DataLoader(make_photos(160), 4, shuffle=True), DataLoader(make_photos(16), 16)
optimizer = torch.optim.RMSprop(net.parameters(), lr=1e-2, momentum=0.9)
criterion = nn.BCEWithLogitsLoss()
step = 0
for epoch in range(5):
    net.train()
    total = 0.0
    for photos, masks in train_loader:
        loss = criterion(net(photos), masks)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_value_(net.parameters(), 0.1)
        optimizer.step()
        total += loss.item()
        step += 1
        if step % (len(train_loader) // 10) == 0:
            dice = evaluate(net, val_loader)
    print(f"epoch {epoch} loss {total / len(train_loader):.4f} validation Dice {dice:.3f}")
