"""The one training loop, its DeepSpeed engine and what it stores."""
