"""The served models that come with warpsmith. The framework finds them through `targets.registry` alone."""
