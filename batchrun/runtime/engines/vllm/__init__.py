"""`--engine vllm`: vLLM computes the prompts that batchrun renders. Only backend.py imports it."""
