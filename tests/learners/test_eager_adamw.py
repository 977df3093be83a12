import copy

import torch

from runsleuth.torch_private import EagerAdamW


def test_it_steps_and_restores_as_torchs_adamw():
    def trained(kind):
        weight = torch.nn.Parameter(torch.linspace(-1, 1, 5))
        state = None
        for _ in range(3):
            optimizer = kind([weight], lr=0.1, weight_decay=0.1, fused=True)
            if state:
                optimizer.load_state_dict(state)
            optimizer.zero_grad()
            weight.exp().sum().backward()
            optimizer.step()
            state = copy.deepcopy(optimizer.state_dict())
        return weight

    assert torch.equal(trained(EagerAdamW), trained(torch.optim.AdamW))
