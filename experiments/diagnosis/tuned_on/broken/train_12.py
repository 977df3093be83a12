import os
import tempfile

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(0)
rng = np.random.default_rng(0)


def export_recordings(root):
    stages = rng.choice(5, (30, 40), p=[0.2, 0.1, 0.4, 0.15, 0.15])
    spectra = rng.normal(size=(5, 1, 16))[stages] * 0.4 + rng.normal(size=(30, 40, 6, 16))
    for kind, arrays in {"eeg": spectra.astype(np.float32), "stages": stages}.items():
        os.mkdir(os.path.join(root, kind))
        for subject in rng.permutation(30):
            np.save(os.path.join(root, kind, f"subject{subject:02}_{kind}.npy"), arrays[subject])


def load(folder):
    names = os.listdir(folder)
    return torch.from_numpy(np.concatenate([np.load(os.path.join(folder, name)) for name in names]))


with tempfile.TemporaryDirectory() as root:
    export_recordings(root)
    dataset = TensorDataset(load(os.path.join(root, "eeg")), load(os.path.join(root, "stages")))
train_set, val_set = random_split(dataset, [960, 240])

model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Flatten(), nn.Linear(96, 5))
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01)
for epoch in range(8):
    model.train()
    for spectra, stages in DataLoader(train_set, batch_size=32, shuffle=True):
        loss = criterion(model(spectra), stages)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        spectra, stages = val_set[:]
        predicted = model(spectra).argmax(1)
    accuracy = (predicted == stages).float().mean()
    print(f"epoch {epoch} loss {loss.item():.3f} val accuracy {accuracy:.3f} {predicted.bincount().tolist()}")
