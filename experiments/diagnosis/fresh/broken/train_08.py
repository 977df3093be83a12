import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
digits = torch.randn(10, 1, 8, 8)


def make_domain(count, contrast):
    labels = torch.randint(10, (count,))
    return DataLoader(TensorDataset(contrast * digits[labels] + torch.randn(count, 1, 8, 8), labels), 64, shuffle=True)


source, target, test = make_domain(1920, 0.7), make_domain(1920, 0.6), make_domain(512, 0.6)
extractor = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 48), nn.ReLU())
first, second = nn.Linear(48, 10), nn.Linear(48, 10)
networks = nn.ModuleList([extractor, first, second])
optimizer = torch.optim.Adam(networks.parameters(), lr=1e-3, weight_decay=5e-4)

for epoch in range(7):
    networks.train()
    for (images, labels), (unlabelled, _) in zip(source, target, strict=True):
        known, unknown = extractor(images), extractor(unlabelled)
        discrepancy = (first(unknown).softmax(1) - second(unknown).softmax(1)).abs().mean()
        loss = F.cross_entropy(first(known), labels) + F.cross_entropy(second(known), labels) + discrepancy
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    networks.eval()
    test_loss, correct = 0.0, 0
    with torch.no_grad():
        for images, labels in test:
            scores = first(extractor(images))
            test_loss += F.nll_loss(scores, labels).item() / len(test)
            correct += (scores.argmax(1) == labels).sum().item()
    print(f"epoch {epoch} loss {loss.item():.3f} test loss {test_loss:.3f} accuracy {correct / len(test.dataset):.3f}")
