"""What the `directml` pipelines know about onnxruntime-genai."""

from noxyard import catalog

_UPSTREAM = catalog.Upstream(source="genai")
