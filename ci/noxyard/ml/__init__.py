"""What the upstream projects share: the model hub, torch's rules, CUDA code and GoogleTest."""
