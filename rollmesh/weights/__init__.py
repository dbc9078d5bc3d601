"""Weight versions: their manifests and their transports. No torch here."""
