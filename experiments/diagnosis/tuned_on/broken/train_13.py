import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(0)
digits = load_digits()
labels = torch.tensor(digits.target)
images = torch.tensor(digits.data, dtype=torch.float32) / 16
sounds = 0.4 * torch.randn(10, 20)[labels] + torch.randn(len(labels), 20)
train_set, val_set = random_split(TensorDataset(images, sounds, labels), [1400, 397])


class LateFusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoders = nn.ModuleList(nn.Sequential(nn.Linear(n, 32), nn.ReLU(), nn.Dropout(0.3)) for n in (64, 20))
        self.head = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Dropout(0.3), nn.Linear(48, 10))

    def forward(self, modalities):
        return self.head(torch.cat([encode(x) for encode, x in zip(self.encoders, modalities, strict=True)], 1))


model = LateFusion()
objective = nn.CrossEntropyLoss()
optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
for epoch in range(15):
    model.train()
    for *modalities, target in DataLoader(train_set, batch_size=40, shuffle=True):
        optimizer.zero_grad()
        objective(model(modalities), target).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 8)
        optimizer.step()
    model.eval()
    total, correct = 0.0, 0
    with torch.no_grad():
        for *modalities, target in DataLoader(val_set, batch_size=40):
            model.train()
            out = model(modalities)
            total += objective(out, target).item() * len(target)
            correct += (out.argmax(1) == target).sum().item()
    print(f"epoch {epoch} val loss {total / len(val_set):.4f} val accuracy {correct / len(val_set):.3f}")
