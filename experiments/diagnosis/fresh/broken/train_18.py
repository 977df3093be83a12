import torch
from torch import nn

torch.manual_seed(0)
labels = torch.randint(10, (3000,))
pixels = 0.5 * torch.randn(10, 64)[labels] + torch.randn(3000, 64)


def fit(model, train_data, test_data, epochs, batch_size):
    (x_train, y_train), (x_test, y_test) = train_data, test_data
    optimizer = torch.optim.Adam(model.parameters())
    criterion = nn.CrossEntropyLoss()
    for epoch in range(epochs):
        model.train()
        correct = 0
        for x, y in zip(x_train.split(batch_size), y_train.split(batch_size), strict=True):
            optimizer.zero_grad()
            outputs = model(x)
            criterion(outputs, y).backward()
            optimizer.step()
            correct += (outputs.argmax(1) == y).sum().item()
        print(f"epoch {epoch} training accuracy {correct / len(x_train):.1%}", end=" ")

        model.eval()
        correct, total = 0, 0.0
        with torch.no_grad():
            for x, y in zip(x_test.split(batch_size), y_test.split(batch_size), strict=True):
                outputs = model(x)
                total += criterion(outputs, y).item() * len(x)
                correct += (outputs.argmax(1) == y).sum().item()
        print(f"validation loss {total / len(x_test):.3f} accuracy {correct / len(x_train):.1%}")


network = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 10))
fit(network, (pixels[:2500], labels[:2500]), (pixels[2500:], labels[2500:]), epochs=6, batch_size=50)
