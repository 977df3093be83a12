import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


def make_clips(count):
    actions = torch.randint(4, (count,))
    backgrounds = torch.randn(count, 1, 1, 6, 6)
    clips = 0.2 * torch.randn(count, 3, 4, 6, 6) + 0.3 * backgrounds
    for clip, action in zip(clips, actions.tolist(), strict=True):
        scene = torch.randn(6, 6)
        for frame in range(4):
            clip[:, frame] += scene.roll(frame if action % 2 else -frame, action // 2)
    colours = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]])
    return TensorDataset(clips + colours[actions].view(-1, 3, 1, 1, 1), actions)


train_loader = DataLoader(make_clips(320), batch_size=16, shuffle=True)
test_loader = DataLoader(make_clips(100), batch_size=1)
model = nn.Sequential(
    nn.Conv3d(3, 8, (1, 3, 3)),
    nn.BatchNorm3d(8),
    nn.ReLU(),
    nn.Conv3d(8, 16, (3, 1, 1)),
    nn.BatchNorm3d(16),
    nn.ReLU(),
    nn.AdaptiveAvgPool3d(1),
    nn.Flatten(),
    nn.Linear(16, 4),
)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

model.train()
for epoch in range(8):
    for clips, actions in train_loader:
        loss = criterion(model(clips), actions)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch} loss {loss.item():.4f}")

with torch.no_grad():
    hits = [model(clip).argmax(1).item() == action.item() for clip, action in test_loader]
print(f"test accuracy {sum(hits) / len(hits):.3f}")
