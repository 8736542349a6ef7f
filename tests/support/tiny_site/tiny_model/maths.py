def gated(x, weight):
    return x * weight
