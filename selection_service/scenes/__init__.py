"""Scene registration: listing, inspecting, deduplicating, splitting and relocating scenes."""
