import random
from collections import deque

import torch
from torch import nn

torch.manual_seed(0)
random.seed(0)
SIDE, GOAL, PIT, EPISODES = 4, 15, 6, 150
STARTS = [cell for cell in range(SIDE * SIDE) if cell not in (GOAL, PIT)]
boards = torch.eye(SIDE * SIDE)


def move(cell, action):
    down, right = [(-1, 0), (1, 0), (0, -1), (0, 1)][action]
    cell = min(max(cell // SIDE + down, 0), SIDE - 1) * SIDE + min(max(cell % SIDE + right, 0), SIDE - 1)
    return cell, {GOAL: 10.0, PIT: -10.0}.get(cell, -1.0)


def best_action(cell):
    with torch.no_grad():
        return model(boards[cell : cell + 1]).argmax().item()


def learn():
    cells, actions, rewards, following = map(torch.tensor, zip(*random.sample(memory, 40), strict=True))
    chosen = model(boards[cells]).gather(1, actions.view(-1, 1))
    future = model(boards[following]).max(1).values
    targets = rewards + 0.9 * future * (rewards == -1)
    loss = criterion(chosen, targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def play(cell, epsilon, training):
    for _ in range(12):
        action = random.randrange(4) if random.random() < epsilon else best_action(cell)
        following, reward = move(cell, action)
        if training:
            memory.append((cell, action, reward, following))
            if len(memory) >= 40:
                learn()
        if reward != -1:
            break
        cell = following
    return reward > 0


model = nn.Sequential(nn.Linear(SIDE * SIDE, 48), nn.ReLU(), nn.Linear(48, 4))
optimizer = torch.optim.RMSprop(model.parameters(), lr=5e-3)
criterion = nn.MSELoss()
memory = deque(maxlen=500)
for episode in range(1, EPISODES + 1):
    play(random.choice(STARTS), max(0.1, 1 - episode / EPISODES), training=True)
    if episode % 30 == 0:
        print(f"episode {episode} wins {sum(play(cell, 0, training=False) for cell in STARTS)} of {len(STARTS)}")
