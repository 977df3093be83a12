import random

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
random.seed(0)
BATCH_SIZE = 1
SIDE, PATCH = 64, 10


def make_case():
    top, left = random.randrange(8, SIDE - 12), random.randrange(8, SIDE - 12)
    lesion = torch.zeros(SIDE, SIDE, dtype=torch.long)
    lesion[top : top + 4, left : left + 4] = 1
    return 1.5 * lesion + torch.randn(1, SIDE, SIDE), lesion, (top, left)


def draw_batch(cases, size):
    """The last third of a batch is cut around a lesion, and the rest anywhere."""
    scans, masks = [], []
    for index in range(size):
        scan, lesion, corner = random.choice(cases)
        if index >= round(size * 0.67):
            top, left = (each - random.randrange(7) for each in corner)
        else:
            top, left = random.randrange(SIDE - PATCH), random.randrange(SIDE - PATCH)
        scans.append(scan[:, top : top + PATCH, left : left + PATCH])
        masks.append(lesion[top : top + PATCH, left : left + PATCH])
    return torch.stack(scans), torch.stack(masks)


def dice(found, masks):
    return 2 * (found * masks).sum() / (found.sum() + masks.sum() + 1e-5)


train_cases, val_cases = [make_case() for _ in range(100)], [make_case() for _ in range(20)]
net = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.LeakyReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.LeakyReLU())
net.append(nn.Conv2d(8, 2, 1))
optimizer = torch.optim.Adam(net.parameters(), lr=3e-3)
for epoch in range(8):
    net.train()
    total = 0.0
    for _ in range(50):
        scans, masks = draw_batch(train_cases, BATCH_SIZE)
        logits = net(scans)
        loss = F.cross_entropy(logits, masks) - dice(logits.softmax(1)[:, 1], masks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    net.eval()
    with torch.no_grad():
        scans, masks = draw_batch(val_cases, 60)
        print(f"epoch {epoch} loss {total / 50:.3f} validation Dice {dice(net(scans).argmax(1), masks):.3f}")
