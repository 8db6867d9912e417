import torch
from torch import nn

batch_size = 4096
features = 4096


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(features))

    def forward(self, x):
        return torch.relu(x) * self.scale


def get_inputs():
    return [torch.rand(batch_size, features)]


def get_init_inputs():
    return [features]
