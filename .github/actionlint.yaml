# The original pipelines' own machines, which the files in ci/github name.
self-hosted-runner:
  labels:
    - 1ES.Pool=onnxruntime-genai-Win2022-GPU-A10
    - linux.4xlarge.memory
    - Onnxruntime-Linux-A10-24G
    - onnxruntime-Linux-GPU-A10-12G
    - Onnxruntime-Linux-GPU-A100-WUS3
    - onnxruntime-Ubuntu2204-AMD-CPU
    - performance
    # The builders of the CUDA wheels.
    - linux-arm64-cuda
    - linux-x86_64-cuda
    - windows-x86_64-cuda
