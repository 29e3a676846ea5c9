"""TensorRT-LLM's scaffolding API."""
