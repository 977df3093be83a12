import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
START, END, VOCAB, LENGTH = 0, 1, 12, 4
spelling = torch.cat([torch.tensor([START, END]), 2 + torch.randperm(VOCAB - 2)])


def make_pairs(count):
    sources = torch.randint(2, VOCAB, (count, LENGTH))
    return sources, torch.cat([torch.full((count, 1), START), spelling[sources], torch.full((count, 1), END)], 1)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.source_words, self.target_words = nn.Embedding(VOCAB, 16), nn.Embedding(VOCAB, 16)
        self.encoder, self.decoder = nn.GRU(16, 48, batch_first=True), nn.GRU(16, 48, batch_first=True)
        self.generator = nn.Linear(96, VOCAB)

    def forward(self, sources, prefixes):
        memory, state = self.encoder(self.source_words(sources))
        queries, _ = self.decoder(self.target_words(prefixes), state)
        context = (queries @ memory.mT).softmax(2) @ memory
        return self.generator(torch.cat([queries, context], 2))


def translate(model, sources):
    prefixes = torch.full((len(sources), 1), START)
    for _ in range(LENGTH + 2):
        prefixes = torch.cat([prefixes, model(sources, prefixes)[:, -1:].argmax(2)], 1)
    sentences = []
    for row in prefixes[:, 1:].tolist():
        tokens = row[: row.index(END)] if END in row else row
        sentences.append(tokens[:-1])
    return sentences


def sequence_loss(sources, targets):
    return nn.functional.cross_entropy(model(sources, targets[:, :-1]).flatten(0, 1), targets[:, 1:].flatten())


loader = DataLoader(TensorDataset(*make_pairs(1600)), batch_size=32, shuffle=True)
valid_sources, valid_targets = make_pairs(100)
model = Translator()
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
for epoch in range(6):
    model.train()
    for sources, targets in loader:
        optimizer.zero_grad()
        sequence_loss(sources, targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
    model.eval()
    with torch.no_grad():
        print(f"epoch {epoch} validation perplexity {sequence_loss(valid_sources, valid_targets).exp():.3f}")

with torch.no_grad():
    pairs = zip(translate(model, valid_sources), valid_targets[:, 1:-1].tolist(), strict=True)
print(f"{sum(made == wanted for made, wanted in pairs)} of 100 translations match")
