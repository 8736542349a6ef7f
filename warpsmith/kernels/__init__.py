"""The device library: what CuTe kernels share, whatever their model. docs/device-library.md describes it."""
