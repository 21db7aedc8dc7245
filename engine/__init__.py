"""The compiler. Only the `comfy` and `diffusers` subpackages know a host."""
