import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from debugger.diagnose.checks import workloads
from debugger.diagnose.checks.cases import broken, look_alike
from debugger.diagnose.checks.workloads import (
    CLASSES,
    FEATURES,
    HIDDEN,
    Lora,
    batches,
    blobs,
    convnet,
    descend,
    fit,
    images,
    measure,
    mlp,
    plane,
)


@pytest.fixture
def body():
    return workloads.pretrained_body()


def freeze(module):
    for parameter in module.parameters():
        parameter.requires_grad = False
    return module


def with_adapters(body):
    freeze(body)
    return nn.Sequential(*(Lora(layer) if isinstance(layer, nn.Linear) else layer for layer in body))


@broken(
    "frozen_parameters",
    blames="parameter.requires_grad",
    says="the weights of Sequential.2 are frozen at their random initial values (132 of 676 weights)",
)
def test_a_new_head_is_frozen_in_place_of_the_body():
    model = mlp()
    freeze(model[-1])
    fit(model, blobs(), optimizer=torch.optim.Adam(model.parameters(), 1e-3))


@broken(
    "frozen_parameters",
    blames="parameter.requires_grad",
    says="Sequential.0.0.up, Sequential.0.2.up are frozen at zero",
)
def test_adapters_are_frozen_with_the_model_that_holds_them(body):
    adapted = freeze(with_adapters(body))
    fit(nn.Sequential(adapted, nn.Linear(HIDDEN, CLASSES)), blobs())


@broken("frozen_parameters", blames="parameter.requires_grad", says="none of the 676 weights requires a gradient")
def test_everything_is_frozen_and_the_error_is_silenced_at_the_loss():
    fit(freeze(mlp()), blobs(), lambda logits, labels: functional.cross_entropy(logits, labels).requires_grad_())


@look_alike("frozen_parameters")
def test_a_new_head_learns_on_a_frozen_pretrained_body(body):
    fit(nn.Sequential(freeze(body), nn.Linear(HIDDEN, CLASSES)), blobs())


@look_alike("frozen_parameters")
def test_adapters_learn_in_a_frozen_model(body):
    fit(nn.Sequential(with_adapters(body), nn.Linear(HIDDEN, CLASSES)), blobs())


@look_alike("frozen_parameters")
def test_random_features_are_frozen_on_purpose():
    model = mlp(hidden=(128,))
    freeze(model[0])
    fit(model, blobs())


@look_alike("frozen_parameters")
def test_a_student_learns_from_a_frozen_teacher(body):
    teacher = freeze(body).eval()
    student = mlp(HIDDEN, hidden=(64,))
    optimizer = torch.optim.Adam(student.parameters(), 2e-2)
    for inputs, _ in batches(blobs(), 64):
        descend(optimizer, functional.mse_loss(student(inputs), teacher(inputs)))


@broken(
    "missing_step",
    blames="functional.cross_entropy(model(inputs), labels).backward()",
    says="32 backward passes reached Sequential.0, Sequential.2, and no optimizer step followed",
)
def test_the_step_is_forgotten():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for inputs, labels in batches(blobs(), 32):
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), labels).backward()


@broken("update_lost", blames="optimizer.zero_grad()", says="100% of the gradients are cleared before any step")
def test_gradients_are_cleared_between_backward_and_step():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for inputs, labels in batches(blobs(), 32):
        functional.cross_entropy(model(inputs), labels).backward()
        optimizer.zero_grad()
        optimizer.step()


@broken("update_lost", blames="optimizer.zero_grad()", says="100% of the gradients are cleared before any step")
def test_the_step_comes_before_backward():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for inputs, labels in batches(blobs(), 32):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(inputs), labels)
        optimizer.step()
        loss.backward()


@broken(
    "missing_step",
    blames="loss.backward()",
    says="32 backward passes reached Sequential.0, and no optimizer step followed",
)
def test_only_one_of_two_optimizers_steps():
    model = mlp()
    optimizers = [torch.optim.Adam(layer.parameters(), 1e-2) for layer in (model[0], model[2])]
    for inputs, labels in batches(blobs(), 32):
        model.zero_grad()
        loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizers[1].step()


@look_alike("missing_step")
def test_weights_are_updated_by_hand():
    model = mlp()
    for inputs, labels in batches(blobs(), 48):
        model.zero_grad()
        functional.cross_entropy(model(inputs), labels).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.3 * parameter.grad


@look_alike("missing_step")
@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_calls_its_closure_many_times_for_a_step(line_search):
    inputs, targets = plane(256)
    model = mlp(1, hidden=(8,))
    optimizer = torch.optim.LBFGS(model.parameters(), 0.5, max_iter=10, history_size=5, line_search_fn=line_search)

    def closure():
        optimizer.zero_grad()
        loss = functional.mse_loss(model(inputs), targets)
        loss.backward()
        return loss

    for _ in range(4):
        optimizer.step(closure)


@broken(
    "missing_zero_grad",
    blames="loss.backward()",
    says="100% of the checked steps still held the previous step's gradients",
)
def test_gradients_are_never_cleared():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for inputs, labels in batches(blobs(), 24):
        loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()


@broken(
    "missing_zero_grad",
    blames="optimizer.zero_grad()",
    says="the previous step's gradients. This zero_grad() ran {times} in 48 steps",
)
@pytest.mark.parametrize(
    ("cleared_every", "times"), [(1000, "once"), (16, "3 times")], ids=["at the start", "once an epoch"]
)
def test_gradients_pile_up_over_steps(cleared_every, times):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for step, (inputs, labels) in enumerate(batches(blobs(), 48)):
        if step % cleared_every == 0:
            optimizer.zero_grad()
        loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()


@broken(
    "missing_zero_grad",
    blames="loss.backward()",
    says="50% of the checked steps still held the previous step's gradients",
)
def test_only_one_of_two_optimizers_clears_its_gradients():
    model = mlp()
    optimizers = [torch.optim.SGD(layer.parameters(), 0.05) for layer in (model[0], model[2])]
    for inputs, labels in batches(blobs(), 32):
        optimizers[1].zero_grad()
        loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()


@look_alike("missing_zero_grad")
def test_gradients_are_accumulated_over_four_batches():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for step, (inputs, labels) in enumerate(batches(blobs(), 96, size=8), start=1):
        (functional.cross_entropy(model(inputs), labels) / 4).backward()
        if step % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()


@look_alike("missing_zero_grad")
@pytest.mark.parametrize("way", ["set to None", "zeroed in place"])
def test_gradients_are_cleared_by_hand(way):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for inputs, labels in batches(blobs(), 32):
        functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad = None if way == "set to None" else parameter.grad.zero_()


@look_alike("missing_zero_grad", may_abstain=True)
def test_a_generators_turn_leaves_gradients_in_the_discriminator():
    workloads.train_gan()


class TwoParts(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.body = body or nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.ReLU())
        self.head = nn.Linear(HIDDEN, CLASSES)

    def forward(self, inputs):
        return self.head(self.body(inputs))


@broken(
    "detached_graph",
    blames="features = features.detach()",
    says="no gradient reaches Detached.body.0 (544 of 676 weights)",
)
def test_features_are_detached():
    class Detached(TwoParts):
        def forward(self, inputs):
            features = self.body(inputs)
            features = features.detach()
            return self.head(features)

    fit(Detached(), blobs())


@broken(
    "detached_graph", blames="with torch.no_grad():", says="no gradient reaches Unrecorded.body.0 (544 of 676 weights)"
)
def test_a_new_body_runs_without_gradients():
    class Unrecorded(TwoParts):
        def forward(self, inputs):
            with torch.no_grad():
                features = self.body(inputs)
            return self.head(features)

    fit(Unrecorded(), blobs())


@broken(
    "detached_graph",
    blames="loss = torch.tensor(",
    says="no gradient reaches Sequential.0, Sequential.2 (676 of 676 weights)",
)
def test_the_loss_is_rebuilt_from_its_number():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for inputs, labels in batches(blobs(), 32):
        error = functional.cross_entropy(model(inputs), labels)
        loss = torch.tensor(error.item(), requires_grad=True)
        descend(optimizer, loss)


@look_alike("detached_graph")
def test_a_pretrained_body_only_supplies_features(body):
    class Extractor(TwoParts):
        def forward(self, inputs):
            with torch.no_grad():
                features = self.body(inputs)
            return self.head(features)

    fit(Extractor(body), blobs())


@look_alike("detached_graph")
def test_a_second_head_is_computed_and_ignored():
    class Pooled(TwoParts):
        def __init__(self):
            super().__init__()
            self.pooler = nn.Linear(HIDDEN, HIDDEN)

        def forward(self, inputs):
            features = self.body(inputs)
            return self.head(features), self.pooler(features)

    fit(Pooled(), blobs(), lambda outputs, labels: functional.cross_entropy(outputs[0], labels))


@look_alike("detached_graph")
def test_a_straight_through_estimator_detaches_only_its_rounding():
    class Quantised(TwoParts):
        def forward(self, inputs):
            features = self.body(inputs)
            return self.head(features + (features.round() - features).detach())

    fit(Quantised(), blobs())


@broken(
    "wrong_optimizer_params",
    blames="self.hidden = [",
    says="which model.parameters() leaves out and no optimizer holds (1,600 of 1,732 weights)",
)
def test_layers_are_kept_in_a_plain_list():
    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = [nn.Linear(FEATURES, HIDDEN), nn.Linear(HIDDEN, HIDDEN)]
            self.head = nn.Linear(HIDDEN, CLASSES)

        def forward(self, inputs):
            for layer in self.hidden:
                inputs = layer(inputs).relu()
            return self.head(inputs)

    fit(Listed(), blobs())


@broken(
    "wrong_optimizer_params",
    blames="return self.head(nn.Linear(",
    says=("the forward pass uses Linear", "which model.parameters() leaves out"),
)
def test_a_layer_is_made_anew_in_each_forward_pass():
    class Forgetful(TwoParts):
        def forward(self, inputs):
            features = self.body(inputs)
            return self.head(nn.Linear(HIDDEN, HIDDEN)(features))

    fit(Forgetful(), blobs())


@broken(
    "wrong_optimizer_params",
    blames="optimizer = torch.optim.Adam(",
    says="TwoParts.head, which no optimizer holds (132 of 3,300 weights)",
)
def test_the_head_is_replaced_after_the_optimizer_is_made(body):
    model = TwoParts(body)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    model.head = nn.Linear(HIDDEN, CLASSES)
    fit(model, blobs(), optimizer=optimizer)


@broken(
    "wrong_optimizer_params",
    blames="optimizer = torch.optim.Adam(",
    says="TwoParts.body.0, TwoParts.head, which no optimizer holds (676 of 676 weights)",
)
def test_the_optimizer_belongs_to_an_earlier_model():
    optimizer = torch.optim.Adam(TwoParts().parameters(), 1e-2)
    fit(TwoParts(), blobs(), optimizer=optimizer)


@broken(
    "wrong_optimizer_params",
    blames="optimizer = torch.optim.Adam(",
    says="which no optimizer holds (808 of 1,624 weights)",
)
def test_the_optimizer_holds_the_decoder_and_not_the_encoder():
    encoder = mlp(8)
    decoder = mlp(FEATURES, inputs=8)
    optimizer = torch.optim.Adam(decoder.parameters(), 1e-2)
    for points, _ in batches(blobs(), 32):
        descend(optimizer, functional.mse_loss(decoder(encoder(points)), points))


@broken(
    "wrong_optimizer_params", blames="generator_optimizer = ", says="which no optimizer holds (688 of 1,265 weights)"
)
def test_both_optimizers_of_a_gan_hold_the_discriminator():
    generator = mlp(FEATURES, inputs=4)
    discriminator = mlp(1)
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters())
    generator_optimizer = torch.optim.Adam(discriminator.parameters())
    for points, _ in batches(blobs(), 16):
        fakes = generator(torch.randn(len(points), 4))
        mistakes = functional.softplus(discriminator(fakes.detach())) + functional.softplus(-discriminator(points))
        descend(discriminator_optimizer, mistakes.mean())
        descend(generator_optimizer, functional.softplus(-discriminator(fakes)).mean())


@look_alike("wrong_optimizer_params")
def test_only_the_head_of_a_pretrained_model_is_optimized(body):
    model = TwoParts(body)
    fit(model, blobs(), optimizer=torch.optim.Adam(model.head.parameters(), 1e-2))


@look_alike("wrong_optimizer_params")
def test_layers_in_a_plain_list_are_handed_to_the_optimizer():
    layers = [nn.Linear(FEATURES, HIDDEN), nn.Linear(HIDDEN, CLASSES)]
    optimizer = torch.optim.Adam([{"params": layer.parameters()} for layer in layers], 1e-2)
    for inputs, labels in batches(blobs(), 32):
        descend(optimizer, functional.cross_entropy(layers[1](layers[0](inputs).relu()), labels))


@look_alike("wrong_optimizer_params")
def test_a_moving_average_of_the_model_is_in_no_optimizer():
    model = mlp()
    average = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for inputs, labels in batches(blobs(), 48):
        logits = model(inputs)
        disagreement = functional.mse_loss(logits, average(inputs).detach())
        descend(optimizer, functional.cross_entropy(logits, labels) + 0.01 * disagreement)
        for averaged, current in zip(average.parameters(), model.parameters(), strict=True):
            averaged.data.lerp_(current.data, 0.1)


@broken(
    "batchnorm_eval_mode",
    blames="model.eval()",
    says="batch norm was in eval mode in ~80% of the sampled training steps",
)
def test_training_mode_is_not_restored_after_the_first_validation():
    model = convnet()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    data = images()
    held_out = images(64)
    for _ in range(5):
        for inputs, labels in batches(data, 8):
            logits = model(inputs)
            descend(optimizer, functional.cross_entropy(logits, labels))
        measure(model, held_out)
        model.eval()


@look_alike("batchnorm_eval_mode")
def test_modes_are_switched_for_each_validation():
    fit(convnet(), images(), steps=32, validation=images(64))


@pytest.fixture
def trained_convnet():
    torch.manual_seed(3)
    model = convnet()
    fit(model, images(), steps=60)
    return model


@look_alike("batchnorm_eval_mode")
def test_a_frozen_pretrained_body_keeps_its_statistics(trained_convnet):
    body = freeze(trained_convnet[:-1]).eval()
    fit(nn.Sequential(body, nn.Linear(72, CLASSES)), images(), steps=32)


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = mlp(8)
        self.decoder = mlp(FEATURES, inputs=8)

    def forward(self, points):
        means = self.encoder(points)
        code = (means + torch.randn_like(means)).detach()
        return self.decoder(code), means


@broken("detached_graph", blames="code = (means", says="sends no gradient to encoder.0, encoder.2")
def test_only_the_kl_term_reaches_an_encoder():
    model = Variational()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for points, _ in batches(blobs(), 40):
        restored, means = model(points)
        descend(optimizer, functional.mse_loss(restored, points) + means.square().mean())


@broken(
    "frozen_parameters",
    blames="agent[:-1].requires_grad_(False)",
    says="Sequential.0, Sequential.2 are frozen at their random initial values (4,608 of 4,673 weights)",
)
def test_an_agents_body_is_frozen_though_its_loss_falls():
    env = workloads.Corridor()
    agent = mlp(1, inputs=env.cells, hidden=(64, 64))
    agent[:-1].requires_grad_(False)
    optimizer = torch.optim.Adam(agent.parameters(), 1e-2)
    for _ in range(40):
        state = env.reset()[None]
        with torch.no_grad():
            agent(state)
        descend(optimizer, (agent(state) - 1).square().mean())


@broken("missing_step", blames="optimizer.step()", says="only 3 steps in 48 backward passes")
def test_the_step_is_outside_the_loop_over_the_batches():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(3):
        for inputs, labels in batches(blobs(), 16):
            nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
