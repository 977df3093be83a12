import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
moods = torch.randn(4, 24)


def make_utterances(count):
    emotions = torch.randint(4, (count,))
    return TensorDataset(0.5 * moods[emotions].unsqueeze(1) + 2 * torch.randn(count, 10, 24), emotions)


class EmotionRecogniser:
    def __init__(self):
        self.frames = nn.Sequential(nn.Linear(24, 32), nn.ReLU())
        self.head = nn.Linear(32, 4)
        self.modules = nn.ModuleList([self.frames, self.head])
        self.optimizer = torch.optim.Adam(self.modules.parameters(), lr=2e-3)

    def compute_loss(self, features, emotions):
        return nn.functional.cross_entropy(self.head(self.frames(features).mean(1)), emotions)

    def check_gradients(self):
        for parameter in self.modules.parameters():
            if not parameter.grad.isfinite().all():
                parameter.grad = None

    def fit_batch(self, batch):
        loss = self.compute_loss(*batch)
        loss.backward()
        if self.check_gradients():
            self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


train_loader = DataLoader(make_utterances(960), batch_size=32, shuffle=True)
valid_loader = DataLoader(make_utterances(256), batch_size=64)
recogniser = EmotionRecogniser()
for epoch in range(8):
    recogniser.modules.train()
    train_loss = sum(recogniser.fit_batch(batch) for batch in train_loader) / len(train_loader)
    recogniser.modules.eval()
    with torch.no_grad():
        valid_loss = sum(recogniser.compute_loss(*batch).item() for batch in valid_loader) / len(valid_loader)
    print(f"epoch {epoch} train loss {train_loss:.4f} valid loss {valid_loss:.4f}")
