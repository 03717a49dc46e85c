"""The ops' forms for GPUs. Each writes one source, which serves OpenCL and CUDA."""
