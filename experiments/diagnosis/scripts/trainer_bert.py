import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

torch.manual_seed(0)
topics = torch.randint(3, (1200,))
words = torch.where(
    torch.rand(1200, 12) < 0.4, 10 * topics[:, None] + torch.randint(10, (1200, 12)), torch.randint(60, (1200, 12))
)
rows = [{"labels": topic, "input_ids": text} for topic, text in zip(topics, words, strict=True)]

config = BertConfig(
    vocab_size=60, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64, num_labels=3
)
arguments = TrainingArguments(
    "out",
    learning_rate=2e-3,
    num_train_epochs=5,
    per_device_train_batch_size=32,
    per_device_eval_batch_size=100,
    eval_strategy="epoch",
    save_total_limit=1,
    disable_tqdm=True,
)
Trainer(BertForSequenceClassification(config), arguments, train_dataset=rows[:1000], eval_dataset=rows[1000:]).train()
