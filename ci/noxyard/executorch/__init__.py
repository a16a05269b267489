"""What the `webgpu_native` pipeline knows about ExecuTorch and Dawn."""

from noxyard import catalog

_UPSTREAM = catalog.Upstream(source="executorch")
