"""Turns programs into something that runs on a device. Nothing else in the engine asks what the device is."""
