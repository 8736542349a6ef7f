"""The device library: what CuTe kernels share."""
