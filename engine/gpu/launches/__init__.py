"""Which kernels share a launch, and which launches wait for each other."""
