import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


def make_pairs(count):
    changed = (F.interpolate(torch.randn(count, 1, 3, 3), size=12, mode="bilinear") > 0.4).float()
    before = torch.randn(count, 3, 12, 12)
    lighting = torch.randn(count, 1, 12, 12)
    return before, torch.where(changed.bool(), torch.randn_like(before), before) + 1.5 * lighting, changed


def distances(before, after):
    one, other = (embedder(images).permute(0, 2, 3, 1).flatten(0, 2) for images in (before, after))
    return F.pairwise_distance(one, other)


def contrastive_loss(distance, changed, margin=2.0):
    changed = changed.view(-1, 1)
    return ((1 - changed) * distance**2 + changed * (margin - distance).clamp(min=0) ** 2).sum()


loader = DataLoader(TensorDataset(*make_pairs(100)), batch_size=1, shuffle=True)
val_before, val_after, val_changed = make_pairs(20)
embedder = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 8, 1))
optimizer = torch.optim.Adam(embedder.parameters(), lr=3e-3)
for epoch in range(5):
    embedder.train()
    total = 0.0
    for before, after, changed in loader:
        loss = contrastive_loss(distances(before, after), changed)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    embedder.eval()
    with torch.no_grad():
        found, wanted = distances(val_before, val_after) > 1, val_changed.view(-1).bool()
    f_score = 2 * (found & wanted).sum() / (found.sum() + wanted.sum())
    print(f"epoch {epoch} loss {total / len(loader):.2f} F-score {f_score:.3f}")
