"""A candidate as data: the bundle format, and the sandboxed compiler that makes bundles."""
