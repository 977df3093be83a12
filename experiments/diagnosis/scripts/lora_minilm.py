import random

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

random.seed(0)
torch.manual_seed(0)
NAME = "sentence-transformers/all-MiniLM-L6-v2"
moods = [
    ["awful", "dull", "broken", "rude", "bland", "filthy"],
    ["lovely", "superb", "friendly", "clean", "tasty", "fun"],
]
things = ["hotel", "film", "soup", "train", "waiter", "book", "room", "show", "shop", "park", "cafe", "band"]
rows = [
    (f"{opening} the {thing} was {word}", mood)
    for opening in ("sadly or not", "honestly", "today", "I think")
    for thing in things
    for mood in (0, 1)
    for word in moods[mood]
]
random.shuffle(rows)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = get_peft_model(
    AutoModelForSequenceClassification.from_pretrained(NAME),
    LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"]),
)
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)


def loss_on(chunk):
    texts, labels = zip(*chunk, strict=True)
    return model(**tokenizer(list(texts), padding=True, return_tensors="pt"), labels=torch.tensor(labels)).loss


for start in range(64, len(rows), 8):
    model.train()
    loss_on(rows[start : start + 8]).backward()
    optimizer.step()
    optimizer.zero_grad()
    if start % 128 == 120:
        model.eval()
        with torch.no_grad():
            print("validation loss", loss_on(rows[:64]).item())
