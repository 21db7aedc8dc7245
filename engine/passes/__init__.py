"""Changes from program to program that suit every device. They run after a graph has been named."""
