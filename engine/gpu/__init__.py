"""The OpenCL and CUDA devices, and all that they share."""
