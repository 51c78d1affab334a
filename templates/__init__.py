"""Named recipes and model card templates, shipped as package data."""
