"""Seeded damage to valid files."""

import numpy as np

AWKWARD_WORDS = (0, 1, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF, 0x7FC00000, 0x7F800000)


def generate_mutations(content, count, seed=0):
    """Flipped bits, changed bytes, awkward words and cuts, mostly near the front where the structure is."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        damaged = bytearray(content)
        for _ in range(random.integers(1, 4)):
            at = int(random.integers(min(len(damaged), random.choice([128, 1 << 30]))))
            kind = random.integers(7)
            if kind < 2:
                damaged[at] ^= 1 << int(random.integers(8))
            elif kind < 4:
                damaged[at] = int(random.integers(256))
            elif kind < 6:
                damaged[at & ~3 : (at & ~3) + 4] = int(random.choice(AWKWARD_WORDS)).to_bytes(4, "little")
            else:
                del damaged[at + 1 :]
        yield bytes(damaged)
