"""What runs any pipeline. It knows no upstream project, no torch and no nox."""
