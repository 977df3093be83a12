import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
TINY = 1e-31
VOCAB, NODES = 61, 10


def make_questions(count):
    topics = torch.randint(4, (count,))
    on_topic = 1 + 15 * topics[:, None] + torch.randint(15, (count, NODES))
    words = torch.where(torch.rand(count, NODES) < 0.6, on_topic, torch.randint(1, VOCAB, (count, NODES)))
    return TensorDataset(words * (torch.arange(NODES) < torch.randint(6, NODES + 1, (count, 1))), topics)


class LearnedGraphClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCAB, 16, padding_idx=0)
        self.metric, self.message, self.head = nn.Linear(16, 16), nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, words):
        nodes, present = self.words(words), (words > 0).float().unsqueeze(2)
        keys = F.normalize(self.metric(nodes), dim=2)
        adjacency = (keys @ keys.mT).relu() * present * present.mT
        scale = (adjacency.sum(2, keepdim=True) + TINY).pow(-0.5)
        nodes = self.message((scale * adjacency * scale.mT) @ nodes).relu()
        return self.head((nodes * present).sum(1) / present.sum(1))


train_loader, val_loader = DataLoader(make_questions(1600), 32, shuffle=True), DataLoader(make_questions(320), 64)
model = LearnedGraphClassifier()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for epoch in range(6):
    model.train()
    for words, topics in train_loader:
        loss = F.cross_entropy(model(words), topics)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        correct = sum((model(words).argmax(1) == topics).sum().item() for words, topics in val_loader)
    print(f"epoch {epoch} loss {loss.item():.4f} validation accuracy {correct / len(val_loader.dataset):.3f}")
