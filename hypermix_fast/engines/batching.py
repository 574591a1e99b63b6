"""How much work goes to a device at once."""

# Episodes are scored in chunks of this many floats: what fits a CPU's cache, or what fills a GPU.
CHUNK_FLOATS = {"cpu": 2**20, "cuda": 2**27}
# From this image size, networks start with a stride, so a pixel needs far less memory.
LARGE_IMAGES = 128

_GPU_IMAGES = 2048
_GPU_BATCHES = 4
_CPU_BYTES = 2**24


def gpu_batch_size(image_size: int) -> int:
    """A power of two that fills a large GPU and fits a small one: 2,048 at 32 px, and 128 at 224 px."""
    pixels = 2**23 if image_size >= LARGE_IMAGES else 2**21
    return min(_GPU_IMAGES, 1 << max(pixels // image_size**2, 1).bit_length() - 1)


def chunk_size(hardware: str, image_size: int) -> int:
    """How many images to decode for one call of `embed`. A GPU needs several batches to overlap uploads."""
    if hardware == "cuda":
        return _GPU_BATCHES * gpu_batch_size(image_size)
    return min(1024, max(1, _CPU_BYTES // (3 * image_size**2 * 64)) * 64)


def stream_size(hardware: str, image_size: int) -> int:
    """The same for a stream of queries. It is smaller, because the first answer waits for a whole batch."""
    if hardware == "cuda":
        return min(chunk_size(hardware, image_size), _GPU_IMAGES)
    return max(1, min(64, 2 * _CPU_BYTES // (3 * image_size**2)))
