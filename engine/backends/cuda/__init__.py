"""GPUs only: building and loading graphs of Triton kernels."""
