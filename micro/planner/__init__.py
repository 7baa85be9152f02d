"""Plans the arena: liveness, aliasing, loops, packing and recomputation."""
