"""What a training job optimises. Every task runs under the one loop."""
