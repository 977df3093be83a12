import torch
from sklearn.datasets import make_classification
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(0)
X, y = make_classification(1500, n_features=16, n_informative=8, flip_y=0.05, random_state=0)
X, y = torch.tensor(X, dtype=torch.float32), torch.tensor(y, dtype=torch.float32).unsqueeze(1)
train_set, val_set = random_split(TensorDataset((X > 0).float(), X, y), [1200, 300])


class WideDeep(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(16, 1)
        self.deep = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, wide, deep):
        return self.wide(wide) + self.deep(deep)


class Accuracy:
    def reset(self):
        self.correct = self.seen = 0

    def __call__(self, logits, target):
        self.correct += ((logits > 0) == target).sum().item()
        self.seen += len(target)
        return self.correct / self.seen


model = WideDeep()
metric = Accuracy()
criterion = nn.BCEWithLogitsLoss()
optimizer = torch.optim.AdamW(model.parameters())
for epoch in range(7):
    model.train()
    metric.reset()
    for wide, deep, target in DataLoader(train_set, batch_size=32, shuffle=True):
        optimizer.zero_grad()
        logits = model(wide, deep)
        criterion(logits, target).backward()
        optimizer.step()
        train_score = metric(logits, target)
    model.eval()
    losses = []
    with torch.no_grad():
        for wide, deep, target in DataLoader(val_set, batch_size=50):
            logits = model(wide, deep)
            losses.append(criterion(logits, target))
            val_score = metric(logits, target)
    print(f"epoch {epoch} acc {train_score:.3f} val acc {val_score:.3f} val loss {torch.stack(losses).mean():.3f}")
