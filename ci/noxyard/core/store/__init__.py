"""Maps a key to an output, here, in a shared cache or in a bundle. It knows no plan."""
