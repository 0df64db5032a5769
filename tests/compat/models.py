import inspect

from torch import nn


def convolutional():
    """Only products and free operators, so that every counter agrees. It takes 1x3x8x8."""
    features = nn.Sequential(nn.Conv2d(3, 4, (5, 3), bias=False), nn.ReLU(), nn.Flatten())
    return nn.Sequential(features, nn.Sequential(nn.Linear(96, 20, bias=False)), nn.Linear(20, 6, bias=False))


CONVOLUTIONAL_MACS = 4 * 6 * 4 * 3 * 15 + 96 * 20 + 20 * 6


class Function(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args):
        return self.function(*args)


def footprint(model):
    """What a counter could leave behind."""
    return [
        (m.training, sorted(vars(m)), list(m._buffers), len(m._forward_hooks), len(m._forward_pre_hooks))
        for m in model.modules()
    ], {key: value.tolist() for key, value in model.state_dict().items()}


def parameters_of(function):
    """The names of a function's parameters, with their defaults; an empty container is as good as None."""
    return [(p.name, p.kind, p.default or None) for p in inspect.signature(function).parameters.values()]
