"""Kiln for diffusers pipelines. It goes by their structure, so importing it loads no diffusers."""
