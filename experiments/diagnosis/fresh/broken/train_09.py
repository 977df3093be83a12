import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
kinds = torch.randint(8, (1536,))
images = torch.randn(8, 32)[kinds] + 0.5 * torch.randn(1536, 32)
loader = DataLoader(images, batch_size=64, shuffle=True)


def augment(batch):
    return batch * (torch.rand_like(batch) > 0.2) + 0.3 * torch.randn_like(batch)


def mlp(inputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 16))


def regression_loss(predictions, projections):
    return -2 * F.cosine_similarity(predictions, projections)


online, predictor = mlp(32), mlp(16)
target = copy.deepcopy(online).requires_grad_(False)
optimizer = torch.optim.SGD([*online.parameters(), *predictor.parameters()], 0.03, momentum=0.9, weight_decay=4e-4)
for epoch in range(12):
    total = 0.0
    for batch in loader:
        one, other = augment(batch), augment(batch)
        loss = regression_loss(predictor(online(one)), target(other))
        loss = (loss + regression_loss(predictor(online(other)), target(one))).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
                slow.lerp_(fast, 0.004)
        total += loss.item()
    print(f"epoch {epoch} loss {total / len(loader):.4f}")

with torch.no_grad():
    codes = online.eval()(images)
    neighbours = torch.cdist(codes[:256], codes[256:]).argmin(1)
print(f"nearest-neighbour accuracy {(kinds[256:][neighbours] == kinds[:256]).float().mean():.3f}")
