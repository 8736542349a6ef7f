from warpsmith.kernels.helpers import load

VECTOR = 4


def gated(x, weight):
    return load(x, VECTOR) * load(weight, VECTOR)
