"""Makes GPTQ checkpoints: `tailrace quantize`, and the Python function of that name."""
