import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
motions = torch.randn(6, 1, 4, 6, 6)


def make_clips(count):
    actions = torch.randint(6, (count,))
    return TensorDataset(0.3 * motions[actions] + torch.randn(count, 1, 4, 6, 6), actions)


class Accuracy:
    def __init__(self):
        self.correct = self.seen = 0

    def update(self, scores, actions):
        self.correct += (scores.argmax(1) == actions).sum().item()
        self.seen += len(actions)
        return self.correct / self.seen


train_loader, valid_loader = DataLoader(make_clips(1280), 32, shuffle=True), DataLoader(make_clips(256), 64)
model = nn.Sequential(nn.Conv3d(1, 6, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(192, 6))
optimizer = torch.optim.SGD(model.parameters(), lr=3e-3, momentum=0.9)
metric = Accuracy()
for epoch in range(8):
    model.train()
    for clips, actions in train_loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(clips), actions)
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        for clips, actions in valid_loader:
            accuracy = metric.update(model(clips), actions)
    print(f"epoch {epoch} loss {loss.item():.3f} validation accuracy {accuracy:.3f}")
