"""The Gradio Space. Only `engine` and `jobs` import PyTorch, and late, so that the page appears first."""
