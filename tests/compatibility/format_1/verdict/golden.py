import numpy as np


def golden_fn(inputs, attrs):
    return np.array([(inputs[0] > 0).sum()])
