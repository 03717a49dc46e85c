"""The NumpyDevice: kernels emitted as LLVM IR, and the threads that replay them."""
