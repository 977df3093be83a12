import torch
from torch import nn

torch.manual_seed(0)
text = torch.tensor(list(b"it was the best of times, it was the worst of times, it was the age of wisdom. " * 30)) % 64


class Speller(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.out = nn.Embedding(64, 16), nn.GRU(16, 48, batch_first=True), nn.Linear(48, 64)

    def forward(self, letters):
        return self.out(self.rnn(self.embed(letters))[0])


model = Speller()
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
for _ in range(240):
    windows = text[torch.randint(len(text) - 13, (16, 1)) + torch.arange(13)]
    loss = nn.functional.cross_entropy(model(windows[:, :-1]).transpose(1, 2), windows[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
print("loss", loss.item())
