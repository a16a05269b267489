"""Maps keys to outputs: locally, in a shared cache or in a bundle. It knows nothing of plans."""
