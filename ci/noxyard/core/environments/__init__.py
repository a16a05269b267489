"""Python environments: where their packages come from, and what uv makes of them."""
