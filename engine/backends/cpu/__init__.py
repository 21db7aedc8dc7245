"""What only a CPU needs: tuned kernels, native libraries and the activation pool."""
