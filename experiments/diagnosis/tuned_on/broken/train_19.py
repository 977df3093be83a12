import torch
from transformers import MBartConfig, MBartForConditionalGeneration

torch.manual_seed(0)
config = MBartConfig(
    vocab_size=40,
    d_model=32,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=64,
    decoder_ffn_dim=64,
    max_position_embeddings=16,
)
model = MBartForConditionalGeneration(config)

dictionary = torch.randperm(36) + 4
words = torch.randint(36, (8, 4))
end = torch.tensor([[config.eos_token_id, 3]]).expand(8, 2)
model_inputs = {"input_ids": torch.cat([words + 4, end], 1), "attention_mask": torch.ones(8, 6, dtype=torch.long)}
labels = torch.cat([dictionary[words], end], 1)

model.train()
for step in range(250):
    output = model(**model_inputs, labels=labels)
    if step % 50 == 0:
        print(f"step {step} loss {output.loss.item():.4f}")

model.eval()
with torch.no_grad():
    predicted = model(**model_inputs, labels=labels).logits.argmax(-1)
print(f"tokens right {(predicted == labels).float().mean():.3f}")
