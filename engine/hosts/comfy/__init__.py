"""The ComfyUI adapter. Only this subpackage and the nodes import ComfyUI."""
