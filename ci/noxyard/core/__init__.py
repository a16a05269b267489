"""What runs any pipeline. It names no upstream project or framework, and imports no nox."""
