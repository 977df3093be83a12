"""Holds tiny data sets, models and training loops, all of them sound. A test brings its own fault."""

import copy
import functools
import itertools
import math

import torch
from torch import nn
from torch.nn import functional

FEATURES = 16
CLASSES = 4
HIDDEN = 32
BATCH = 32
VOCABULARY = 20
PAD = 0
MASK = 1
FIRST_WORD = 2
LENGTH = 12
WIDTH = 24
ROUNDS = 8  # of validation in a run
CROSS_ENTROPY = nn.CrossEntropyLoss()


def _constants(*shape):
    """Return the same random numbers each time, so that all rows of a data set follow one rule."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def blobs(rows=512, *, classes=CLASSES, distance=0.8, shares=None):
    """Return points around one centre for each class, and their classes."""
    labels = torch.multinomial(torch.tensor(shares or [1] * classes).float(), rows, replacement=True)
    return distance * _constants(classes, FEATURES)[labels] + torch.randn(rows, FEATURES), labels


def plane(rows=512):
    """Return points, and a column of noisy linear targets with a deviation of about 1."""
    inputs = torch.randn(rows, FEATURES)
    return inputs, inputs @ _constants(FEATURES, 1) / math.sqrt(FEATURES) + 0.1 * torch.randn(rows, 1)


def images(rows=256):
    """Return noisy pictures of 6 by 6 pixels in three channels, and their classes."""
    labels = torch.randint(CLASSES, (rows,))
    return 0.5 * _constants(CLASSES, 3, 6, 6)[labels] + torch.randn(rows, 3, 6, 6), labels


def signals(rows=256):
    """Return noisy series as [rows, positions, features], and their classes."""
    centres, labels = blobs(rows, distance=1.5)
    return centres[:, None] / 2 + torch.randn(rows, 6, FEATURES) / 2, labels


def sentences(rows=256, length=LENGTH + 1):
    """Return rows of word ids, in which each word is one or two ids after the one before."""
    strides = 1 + (torch.rand(rows, length) < 0.2).long()
    words = torch.randint(VOCABULARY, (rows, 1)) + strides.cumsum(1)
    return FIRST_WORD + words % (VOCABULARY - FIRST_WORD)


def padded_sentences(rows=256):
    """Return sentences of 3 to 8 words, with padding after them."""
    lengths = torch.randint(3, 9, (rows, 1))
    return sentences(rows).masked_fill(torch.arange(LENGTH + 1) >= lengths, PAD)


def shifted(tokens):
    """Return sentences as inputs, and the next word at each position."""
    return tokens[:, :-1], tokens[:, 1:]


def mlp(outputs=CLASSES, *, inputs=FEATURES, hidden=(HIDDEN,), activation=nn.ReLU):
    """Return a perceptron with torch's own first weights."""
    layers = []
    for fan_in, fan_out in itertools.pairwise([inputs, *hidden]):
        layers += [nn.Linear(fan_in, fan_out), activation()]
    return nn.Sequential(*layers, nn.Linear(hidden[-1], outputs))


def convnet():
    """Return a classifier of `images` with batch norm."""
    body = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(72, CLASSES))


@functools.cache
def _pretrained():
    with torch.random.fork_rng([]):
        torch.manual_seed(2)
        model = mlp(12, hidden=(64, HIDDEN))
        fit(model, blobs(2048, classes=12), steps=300)
    model.zero_grad()
    return model


def pretrained_body():
    """Return the hidden layers of a perceptron that has learned other blobs. Call it before the probe is on."""
    return copy.deepcopy(_pretrained()[:-1])


class Lora(nn.Module):
    """This adds a product of two thin matrices to a layer. The second begins at zero."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        self.up.weight = nn.Parameter(torch.zeros(base.out_features, 4))

    def forward(self, inputs):
        return self.base(inputs) + self.up(self.down(inputs))


class Transformer(nn.Module):
    """This gives the logits of a word at each position."""

    def __init__(self, *, causal=True, outputs=VOCABULARY):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH + 1, WIDTH)
        self.projection = nn.Linear(WIDTH, 3 * WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, outputs)
        self.causal = causal

    def forward(self, tokens):
        hidden = self.words(tokens) + self.positions(torch.arange(tokens.shape[1]))
        queries, keys, values = self.projection(hidden).chunk(3, dim=-1)
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=self.causal)
        return self.head(self.norm(hidden + attended))


class Recurrent(nn.Module):
    """This reads [positions, rows] of words from a given state, and returns logits and the new state."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, state=None):
        hidden, state = self.lstm(self.words(tokens), state)
        return self.head(hidden), state


def token_loss(logits, targets, **options):
    """Return the cross-entropy over all positions."""
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


def batches(data, steps, size=BATCH):
    """Yield so many batches of (inputs, targets), shuffled anew for each epoch."""
    inputs, targets = data
    epochs = (torch.randperm(len(inputs)).split(size) for _ in itertools.count())
    for rows in itertools.islice(itertools.chain.from_iterable(epochs), steps):
        yield inputs[rows], targets[rows]


def measure(model, data, criterion=CROSS_ENTROPY):
    """Return a model's loss on some rows, in their order, and leave it in training mode."""
    model.eval()
    total = 0.0
    with torch.no_grad():
        for inputs, targets in zip(data[0].split(64), data[1].split(64), strict=True):
            total += criterion(model(inputs), targets).item() * len(inputs)
    model.train()
    return total / len(data[0])


def fit(model, data, criterion=CROSS_ENTROPY, *, steps=40, optimizer=None, scheduler=None, validation=None):
    """Train a model by the usual loop. The scheduler steps after each batch."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-2)
    for step, (inputs, targets) in enumerate(batches(data, steps), start=1):
        optimizer.zero_grad()
        outputs = model(inputs)
        loss = criterion(outputs, targets)
        loss.backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        if validation and step % (steps // ROUNDS) == 0:
            measure(model, validation, criterion)


def descend(optimizer, loss):
    """Take one sound step."""
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train_classifier():
    fit(mlp(), blobs(), validation=blobs(128))


def train_regressor():
    fit(mlp(1), plane(), functional.mse_loss, validation=plane(128))


def train_language_model():
    fit(Transformer(), shifted(sentences()), token_loss)


def train_stateful_rnn():
    """Read long texts in order and time first, and carry the state from each batch to the next."""
    text = sentences(8, length=97).T
    model = Recurrent()
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for _ in range(4):
        state = None
        for start in range(0, 96, 6):
            logits, state = model(text[start : start + 6], state)
            state = tuple(part.detach() for part in state)
            descend(optimizer, token_loss(logits, text[start + 1 : start + 7]))


def train_masked_model():
    model = Transformer(causal=False)
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for _ in range(120):
        tokens = sentences(BATCH, length=5)
        hidden = torch.rand(tokens.shape) < 0.2
        logits = model(tokens.masked_fill(hidden, MASK))
        descend(optimizer, token_loss(logits, tokens.masked_fill(~hidden, -100)))


def train_autoencoder():
    points, _ = blobs(640, distance=2)
    model = mlp(FEATURES, hidden=(HIDDEN, 8, HIDDEN))
    fit(model, (points[:512], points[:512]), functional.mse_loss, steps=64, validation=(points[512:], points[512:]))


class Denoiser(nn.Module):
    """This guesses the noise in a point, given how much of it there is."""

    def __init__(self):
        super().__init__()
        self.layers = mlp(FEATURES, inputs=FEATURES + 1, hidden=(64,))

    def forward(self, points, levels):
        return self.layers(torch.cat([points, levels], dim=1))


def train_diffusion():
    model = Denoiser()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for points, _ in batches(blobs(), 80):
        levels = torch.rand(len(points), 1)
        noise = torch.randn_like(points)
        noisy = (1 - levels).sqrt() * points / 2 + levels.sqrt() * noise
        descend(optimizer, functional.mse_loss(model(noisy, levels), noise))


def train_contrastive():
    """Match two noisy views of each point, as SimCLR does."""
    encoder = mlp(8)
    optimizer = torch.optim.Adam(encoder.parameters(), 1e-2)
    for points, _ in batches(blobs(), 48):
        first = functional.normalize(encoder(points + 0.3 * torch.randn_like(points)))
        second = functional.normalize(encoder(points + 0.3 * torch.randn_like(points)))
        descend(optimizer, functional.cross_entropy(first @ second.T / 0.1, torch.arange(len(points))))


class GraphNetwork(nn.Module):
    """This averages over each node's neighbours, which an adjacency matrix or a list of edges gives."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(FEATURES, HIDDEN)
        self.second = nn.Linear(HIDDEN, CLASSES)

    def forward(self, nodes, graph):
        hidden = self.first(nodes).relu()
        if graph.is_floating_point():
            return self.second(graph @ hidden)
        senders, receivers = graph
        return self.second(hidden.index_add(0, receivers, hidden[senders] / 4))


def small_graph():
    """Return 96 nodes, their classes, and an adjacency matrix that mostly joins nodes of one class."""
    nodes, labels = blobs(96)
    chances = torch.where(labels[:, None] == labels, 0.15, 0.01)
    adjacency = torch.bernoulli(chances).fill_diagonal_(1)
    return nodes, labels, adjacency / adjacency.sum(1, keepdim=True)


def train_graph_network(form="dense"):
    """Learn from the labels of 64 nodes, and validate on the other nodes of the same graph."""
    nodes, labels, adjacency = small_graph()
    graph = {"dense": adjacency, "sparse": adjacency.to_sparse(), "edges": adjacency.nonzero().T}[form]
    model = GraphNetwork()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(32):
        descend(optimizer, functional.cross_entropy(model.train()(nodes, graph)[:64], labels[:64]))
        with torch.no_grad():
            functional.cross_entropy(model.eval()(nodes, graph)[64:], labels[64:])


def train_gan():
    generator = mlp(FEATURES, inputs=4)
    discriminator = mlp(1)
    generator_optimizer = torch.optim.Adam(generator.parameters(), 1e-3)
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), 1e-3)
    real = torch.ones(BATCH, 1)
    criterion = nn.BCEWithLogitsLoss()
    for points, _ in batches(blobs(), 32):
        fakes = generator(torch.randn(BATCH, 4))
        mistakes = criterion(discriminator(points), real) + criterion(discriminator(fakes.detach()), 1 - real)
        descend(discriminator_optimizer, mistakes)
        descend(generator_optimizer, criterion(discriminator(fakes), real))


class Corridor:
    """This env pays 1 at its right end. It has few states, so each comes back often."""

    cells = 6

    def reset(self):
        self.cell = 2
        self.time = 0
        return torch.eye(self.cells)[self.cell]

    def step(self, action):
        self.cell = max(self.cell + 2 * action - 1, 0)
        self.time += 1
        has_arrived = self.cell == self.cells - 1
        return torch.eye(self.cells)[self.cell], float(has_arrived), has_arrived or self.time == 8


def train_dqn():
    env = Corridor()
    network = mlp(2, inputs=env.cells)
    target_network = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    memory = []
    state = env.reset()
    for step in range(100):
        with torch.no_grad():
            greedy = network(state[None]).argmax().item()
        action = greedy if torch.rand(()) < 0.5 else int(torch.randint(2, ()))
        following, reward, done = env.step(action)
        memory.append((state, torch.tensor([action]), torch.tensor(reward), following, torch.tensor(done)))
        state = env.reset() if done else following
        if step < BATCH:
            continue
        drawn = [memory[index] for index in torch.randint(len(memory), (BATCH,))]
        states, actions, rewards, followers, ends = map(torch.stack, zip(*drawn, strict=True))
        with torch.no_grad():
            targets = rewards + 0.9 * ~ends * target_network(followers).amax(1)
        descend(optimizer, functional.smooth_l1_loss(network(states).gather(1, actions).squeeze(1), targets))
        if step % 10 == 0:
            target_network.load_state_dict(network.state_dict())


def train_policy():
    """Play without gradients, and then learn from the very states that were played, as PPO does."""
    env = Corridor()
    policy = mlp(2, inputs=env.cells)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
    for _ in range(24):
        states = [env.reset()]
        actions = []
        done = False
        while not done:
            with torch.no_grad():
                actions.append(torch.distributions.Categorical(logits=policy(states[-1][None])).sample())
            state, reward, done = env.step(actions[-1].item())
            states.append(state)
        choices = torch.distributions.Categorical(logits=policy(torch.stack(states[:-1])))
        descend(optimizer, -(choices.log_prob(torch.cat(actions)) * (reward - 0.5)).mean())


def train_physics_model():
    """Solve u' = -u with u(0) = 1, from the equation alone."""
    model = mlp(1, inputs=1, activation=nn.SiLU)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(48):
        times = torch.rand(BATCH, 1, requires_grad=True)
        heights = model(times)
        (slopes,) = torch.autograd.grad(heights.sum(), times, create_graph=True)
        descend(optimizer, (slopes + heights).square().mean() + (model(torch.zeros(1, 1)) - 1).square().mean())
