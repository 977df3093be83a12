import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
TIME_STEPS, BATCH_SIZE = 10, 32


def get_batch():
    values = torch.rand(BATCH_SIZE, TIME_STEPS)
    marks = torch.zeros(BATCH_SIZE, TIME_STEPS)
    marks.scatter_(1, torch.randint(TIME_STEPS // 2, (BATCH_SIZE, 1)), 1.0)
    marks.scatter_(1, torch.randint(TIME_STEPS // 2, TIME_STEPS, (BATCH_SIZE, 1)), 1.0)
    return torch.stack([values, marks], -1), (values * marks).sum(1)


class Adder(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 32)
        self.linear = nn.Linear(32, 1)

    def forward(self, x):
        states, _ = self.lstm(x)
        return self.linear(states[:, -1]).squeeze(1)


model = Adder()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for report in range(1, 9):
    losses = []
    for _ in range(100):
        data, target = get_batch()
        model.zero_grad()
        loss = F.mse_loss(model(data), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"iteration {100 * report} mse {sum(losses) / len(losses):.4f}")
