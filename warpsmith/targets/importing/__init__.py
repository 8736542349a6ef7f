"""Makes a target from a definition in the FlashInfer Trace format, or from a plain torch function."""
