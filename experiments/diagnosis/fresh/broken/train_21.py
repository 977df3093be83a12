import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
TRAINING_IMAGES = 32
LETTERS, LENGTH, STEPS = 20, 4, 350
font = torch.randn(LETTERS + 1, 8, 3)


def render(count):
    words = torch.randint(1, LETTERS + 1, (count, LENGTH))
    images = font[words].permute(0, 2, 1, 3).flatten(2)
    return images + 0.7 * torch.randn_like(images), words


class CRNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.columns = nn.Sequential(nn.Conv1d(8, 48, 3, padding=1), nn.ReLU())
        self.rnn = nn.LSTM(48, 32, bidirectional=True)
        self.letters = nn.Linear(64, LETTERS + 1)

    def forward(self, images):
        return self.letters(self.rnn(self.columns(images).permute(2, 0, 1))[0]).log_softmax(2)


def ctc_loss(scores, words):
    return criterion(scores, words, [len(scores)] * len(words), [LENGTH] * len(words))


def read(path):
    return [letter for letter in path.unique_consecutive().tolist() if letter]


test_images, test_words = render(100)
loader = DataLoader(TensorDataset(*render(TRAINING_IMAGES)), batch_size=16, shuffle=True)
model = CRNN()
criterion = nn.CTCLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
step = 0
while step < STEPS:
    for images, words in loader:
        model.train()
        loss = ctc_loss(model(images), words)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if step % 50 == 0:
            model.eval()
            with torch.no_grad():
                scores = model(test_images)
                test_loss = ctc_loss(scores, test_words)
            right = sum(read(path) == word.tolist() for path, word in zip(scores.argmax(2).T, test_words, strict=True))
            print(f"step {step} loss {loss.item():.3f} test loss {test_loss:.3f} words right {right}%")
