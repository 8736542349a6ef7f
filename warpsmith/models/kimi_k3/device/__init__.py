"""Device code that several of Kimi K3's kernels share."""
