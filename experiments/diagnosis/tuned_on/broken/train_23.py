import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(0)
has_call = torch.randint(2, (400,)).float()
spectrograms = torch.randn(400, 1, 12, 16)
for clip, present in zip(spectrograms, has_call, strict=True):
    clip[0, torch.randint(2, 10, ()), 3:13] += 2 * present
train_set, val_set = random_split(TensorDataset(spectrograms, has_call), [300, 100])
train_loader = DataLoader(train_set, batch_size=5, shuffle=True)
val_loader = DataLoader(val_set, batch_size=5)

model = nn.Sequential(nn.Conv2d(1, 8, (3, 7)), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 1))
criterion = nn.BCEWithLogitsLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)


def count_correct(outputs, labels):
    preds = (torch.sigmoid(outputs) > 0.5).float()
    return (preds == labels).sum().item()


for epoch in range(6):
    model.train()
    correct = 0
    for inputs, labels in train_loader:
        optimizer.zero_grad()
        outputs = model(inputs)
        loss = criterion(outputs, labels.unsqueeze(1))
        loss.backward()
        optimizer.step()
        correct += count_correct(outputs, labels)
    model.eval()
    with torch.no_grad():
        val_correct = sum(count_correct(model(inputs), labels) for inputs, labels in val_loader)
    print(f"epoch {epoch} accuracy {correct / len(train_set):.3f} val accuracy {val_correct / len(val_set):.3f}")
