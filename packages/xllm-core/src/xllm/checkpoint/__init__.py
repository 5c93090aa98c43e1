"""Reading checkpoints: the hub, safetensors files and quantized formats."""
