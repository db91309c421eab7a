import random


def damaged_copies(data, count, seed=0):
    """Copies of `data` with a few bytes changed, removed, inserted or repeated."""
    rng = random.Random(seed)
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            at, source, length = rng.randrange(len(copy)), rng.randrange(len(data)), rng.randint(1, 12)
            match rng.randrange(5):
                case 0:
                    copy[at] = rng.randrange(256)
                case 1:
                    copy[at] = data[source]
                case 2:
                    del copy[at + 1 : at + 1 + length]
                case 3:
                    copy[at:at] = data[source : source + length]
                case 4:
                    copy[at] ^= 1 << rng.randrange(8)
        yield bytes(copy)
