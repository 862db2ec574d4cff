"""Matrix multiplication, dense and quantized."""
