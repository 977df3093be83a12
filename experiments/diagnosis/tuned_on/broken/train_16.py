import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
WARMUP_EPOCHS = 3
features, labels = load_digits(return_X_y=True)
order = torch.randperm(len(labels))
features, labels = torch.tensor(features, dtype=torch.float32)[order] / 16, torch.tensor(labels)[order]
given = torch.where(torch.rand(1400) < 0.05, torch.randint(10, (1400,)), labels[:1400])
loader = DataLoader(TensorDataset(features[:1400], given), batch_size=64, shuffle=True, drop_last=True)

net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
for epoch in range(20):
    net.train()
    total = 0.0
    for x, y in loader:
        logits = net(x)
        if epoch < WARMUP_EPOCHS:
            loss = F.cross_entropy(logits, y)
        else:
            guesses = logits.detach().softmax(1)
            chosen = guesses.gather(1, y[:, None])[:, 0] > 0.2
            loss = F.cross_entropy(logits[chosen], y[chosen])
            sharpened = F.normalize(guesses**2, p=1)
            loss = loss + 0.1 * F.cross_entropy(logits[~chosen], sharpened[~chosen])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    net.eval()
    with torch.no_grad():
        accuracy = (net(features[1400:]).argmax(1) == labels[1400:]).float().mean()
    print(f"epoch {epoch} loss {total / len(loader):.4f} test accuracy {accuracy:.3f}")
