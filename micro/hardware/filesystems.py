"""Estimates the space that one package directory and the files next to it occupy in a MicroPython file system."""

from collections.abc import Sequence
from math import ceil

FILESYSTEM_TYPES = ("littlefs", "fat")
LITTLEFS_BLOCK_BYTES = 4096
LITTLEFS_POINTER_BYTES = 8  # in each block of a file, on average
LITTLEFS_METADATA_BLOCKS = 5  # a pair for the root, a pair for the package, and one for boot.py or main.py
FAT_SECTOR_BYTES = 512
FAT_FIXED_SECTORS = 33  # the boot sector and the root directory
FAT_CLUSTER_THRESHOLDS = (2 << 20, 8 << 20, 32 << 20, 128 << 20, 512 << 20, 1 << 30)  # Clusters double at each size.
FAT_STOCK_FILES = (512, 512, 3072, 1024)  # boot.py, main.py, pybcdc.inf and README.txt, which the firmware creates
FAT_DIRECTORY_BYTES = 1024


def count_occupied_bytes(file_sizes: Sequence[int], filesystem_type: str, capacity: int) -> int:
    """Includes metadata, and rounds each file up to whole blocks."""
    if filesystem_type == "littlefs":
        block_count = sum(ceil(size / (LITTLEFS_BLOCK_BYTES - LITTLEFS_POINTER_BYTES)) for size in file_sizes)
        return LITTLEFS_BLOCK_BYTES * (LITTLEFS_METADATA_BLOCKS + block_count)
    cluster_bytes = FAT_SECTOR_BYTES << sum(capacity >= threshold for threshold in FAT_CLUSTER_THRESHOLDS)
    cluster_count = sum(ceil(size / cluster_bytes) for size in (*file_sizes, *FAT_STOCK_FILES, FAT_DIRECTORY_BYTES))
    table_sectors = ceil(2 * (capacity // cluster_bytes + 2) / FAT_SECTOR_BYTES)
    return FAT_SECTOR_BYTES * (FAT_FIXED_SECTORS + table_sectors) + cluster_bytes * cluster_count
