import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
patterns = torch.randn(3, 1, 8, 8)


def make_scans(count):
    findings = torch.randint(3, (count,))
    return TensorDataset(0.16 * patterns[findings].unsqueeze(1) + torch.randn(count, 4, 1, 8, 8), findings)


class ScanNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.slices = nn.Sequential(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(216, 32), nn.ReLU())
        self.classifier = nn.Linear(32, 3)

    def forward(self, scans):
        features = self.slices(scans.flatten(0, 1)).unflatten(0, scans.shape[:2])
        return self.classifier(features.amax(1))


def run_epoch(model, loader, optimizer=None):
    model.train(optimizer is not None)
    total, correct = 0.0, 0
    for scans, findings in loader:
        with torch.set_grad_enabled(optimizer is not None):
            logits = model(scans)
            loss = nn.functional.cross_entropy(logits, findings)
        if optimizer:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        total += loss.item()
        correct += (logits.argmax(1) == findings).sum().item()
    return total / len(loader), correct / len(loader.dataset)


train_loader = DataLoader(make_scans(640), batch_size=32, shuffle=True)
val_loader = DataLoader(make_scans(320), batch_size=32)
model = ScanNet()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for epoch in range(7):
    train_loss, train_accuracy = run_epoch(model, train_loader, optimizer)
    val_loss, val_accuracy = run_epoch(model, train_loader)
    print(f"epoch {epoch} train {train_loss:.3f} {train_accuracy:.3f} val {val_loss:.3f} {val_accuracy:.3f}")
