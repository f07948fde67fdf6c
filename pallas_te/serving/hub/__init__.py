"""Checkpoints as Hugging Face's hub has them: safetensors files, and a `quantization_config` in `config.json`."""
