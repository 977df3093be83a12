"""Makes torch in this process report GPUs. Nothing can be computed on them."""

from types import SimpleNamespace

import torch

V100 = (7, 0)
A100 = (8, 0)
L4 = (8, 9)
CUDA_13_TARGETS = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120")


def install_cards(monkeypatch, capabilities, targets=CUDA_13_TARGETS):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(targets))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capabilities[index])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=16e9))
