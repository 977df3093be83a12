import torch
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForMaskedLM, get_linear_schedule_with_warmup

torch.manual_seed(0)
MASK, VOCAB, LENGTH = 1, 50, 8
batch_size, epochs = 16, 20

phrases = torch.randint(2, VOCAB, (12, LENGTH))
corpus = phrases[torch.randint(len(phrases), (384,))]
loader = DataLoader(corpus[:320], batch_size=batch_size, shuffle=True)


def mask_tokens(ids):
    chosen = torch.rand(ids.shape) < 0.2
    return ids.masked_fill(chosen, MASK), ids.masked_fill(~chosen, -100)


config = BertConfig(vocab_size=VOCAB, hidden_size=48, num_hidden_layers=1, num_attention_heads=2, intermediate_size=96)
model = BertForMaskedLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
t_total = len(loader) // batch_size
scheduler = get_linear_schedule_with_warmup(optimizer, 0, t_total)

model.train()
for epoch in range(epochs):
    total = 0.0
    for batch in loader:
        inputs, labels = mask_tokens(batch)
        loss = model(inputs, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        model.zero_grad()
        total += loss.item()
    print(f"epoch {epoch} loss {total / len(loader):.4f}")

model.eval()
with torch.no_grad():
    inputs, labels = mask_tokens(corpus[320:])
    print(f"perplexity {model(inputs, labels=labels).loss.exp():.2f}")
