"""Learn to steady a chaotic laser cavity, by differentiating through the whole rollout.

    python experiments/chaotic_cavity.py

The Ikeda map gives the light's field after each trip round the cavity, and a policy nudges the pump to hold it at
an unstable fixed point. Nearby paths part exponentially, so an early action's adjoint can be a billion times a late
one's, and the few largest drown the rest. A global clip keeps that sum's direction, which is noise. `clip_adjoint`
limits each cavity's action at each step before the sum is taken, and the horizon stays whole.
"""

import torch
from torch import Tensor, nn

from runsleuth.adjoint import AdjointStats, clip_adjoint

FIXED_POINT = torch.tensor([0.5328, 0.2469])
LARGEST_NUDGE = 0.3  # of a pump of 1
HORIZON, CAVITIES, UPDATES = 50, 128, 200


def round_trip(field: Tensor) -> Tensor:
    """Shape: [cavities, 2], the real and the imaginary part."""
    turn = 0.4 - 6 / (1 + field.square().sum(dim=1))
    (real, imaginary), cos, sin = (0.9 * field).unbind(dim=1), turn.cos(), turn.sin()
    return torch.stack([1 + real * cos - imaginary * sin, real * sin + imaginary * cos], dim=1)


def distances(policy: nn.Module, cavities: int, row_limit: float = 0, stats: AdjointStats | None = None) -> Tensor:
    """Each cavity's mean distance from the fixed point, over a rollout from a random start."""
    fields = [torch.rand(cavities, 2) * 2 - torch.tensor([0.4, 1.4])]
    for _ in range(HORIZON):
        action = clip_adjoint(policy(fields[-1] - FIXED_POINT), row_limit, stats)
        fields.append(round_trip(fields[-1]) + LARGEST_NUDGE * action.tanh())
    return (torch.stack(fields[1:]) - FIXED_POINT).norm(dim=2).mean(dim=0)


def train(seed: int, row_limit: float = 0, global_limit: float = 0) -> tuple[float, dict[str, float]]:
    """The trained policy's mean distance on fresh cavities, and the statistics of the adjoints on the way."""
    torch.manual_seed(seed)
    policy = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
    optimizer, stats = torch.optim.Adam(policy.parameters(), 1e-2), AdjointStats("cpu")
    for _ in range(UPDATES):
        optimizer.zero_grad()
        distances(policy, CAVITIES, row_limit, stats).sum().backward()  # a sum, so the row limit is for one cavity
        if global_limit:
            nn.utils.clip_grad_norm_(policy.parameters(), global_limit)
        optimizer.step()
    with torch.no_grad():
        return distances(policy, 4096).mean().item(), stats.metrics()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, limits in {"no clip": {}, "global clip": {"global_limit": 1}, "row clip": {"row_limit": 0.1}}.items():
        distance, metrics = train(seed=0, **limits)
        print(f"{name:12} distance {distance:.2f}   largest adjoint {metrics['action_adjoint_preclip_max_norm']:.0e}")
