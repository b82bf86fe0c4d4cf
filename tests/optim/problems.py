"""Small problems, bases and a plain reference step, shared by the optimizer tests."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

BASES = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1),
    "momentum": lambda p: torch.optim.SGD(p, lr=0.05, momentum=0.9, weight_decay=0.01),
    "nesterov": lambda p: torch.optim.SGD(p, lr=0.05, momentum=0.9, nesterov=True, foreach=True),
    "maximize": lambda p: torch.optim.SGD(p, lr=0.05, maximize=True),
    "adam": lambda p: torch.optim.Adam(p, lr=0.01),
    "fused-adamw": lambda p: torch.optim.AdamW(p, lr=0.01, fused=True),
    "rmsprop": lambda p: torch.optim.RMSprop(p, lr=0.003),
    "adagrad": lambda p: torch.optim.Adagrad(p, lr=0.03),
    "adadelta": lambda p: torch.optim.Adadelta(p, lr=1.0),
}


class Net(nn.Module):
    """Dropout, batch norm, a channels-last weight, a frozen weight and an unused one."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2, bias=False).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(3)
        self.head = nn.Linear(12, 2)
        self.head.bias.requires_grad_(False)
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.head(F.dropout(self.norm(self.conv(x)).tanh().flatten(1), 0.3, self.training))


def problem(dtype=torch.float64):
    torch.manual_seed(0)
    return Net().to(dtype), torch.randn(8, 2, 3, 3, dtype=dtype), torch.randint(2, (8,))


def closure_of(model, inputs, targets):
    def closure():
        model.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        return loss

    return closure


def flat(model):
    return torch.cat([p.detach().reshape(-1) for p in model.parameters()])


def reference_step(model, base, tableau, probe, inputs, targets):
    """The method as written on paper, each stage on its own deep copy of everything."""
    random_state, stages = torch.get_rng_state(), []
    for row in tableau.a:
        twin, twin_base = copy.deepcopy((model, base))
        if row:
            _move(twin, twin_base, _weighted(row, stages), sum(row), probe)
        torch.set_rng_state(random_state)
        closure_of(twin, inputs, targets)()
        stages.append({n: p.grad for n, p in twin.named_parameters() if p.grad is not None})
    torch.set_rng_state(random_state)
    loss = closure_of(model, inputs, targets)()
    for name, gradient in _weighted(tableau.b, stages).items():
        model.get_parameter(name).grad.copy_(gradient)
    base.step()
    return loss


def _weighted(weights, stages):
    return {n: sum(w * g[n] for w, g in zip(weights, stages, strict=True)) for n in stages[0]}


@torch.no_grad()
def _move(model, base, direction, reach, probe):
    start = {name: model.get_parameter(name).clone() for name in direction}
    model.zero_grad()
    group = base.param_groups[0]
    for name, value in direction.items():
        weight = model.get_parameter(name)
        if probe == "gradient":
            weight += (1 if group["maximize"] else -1) * group["lr"] * value
        else:
            weight.grad = torch.empty_like(weight).copy_(value / reach)
    if probe == "update":
        base.step()
        for name, old in start.items():
            model.get_parameter(name).copy_(old + reach * (model.get_parameter(name) - old))
