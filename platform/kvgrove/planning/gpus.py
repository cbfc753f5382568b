"""GPUs as their maker's data sheets describe them."""

from msgspec import Struct

PCIE_4_GB_PER_SECOND = 32


class GPU(Struct, frozen=True):
    name: str
    memory_gib: float
    gb_per_second: float  # of its memory
    tflops: float  # of dense 16-bit products; data sheets often give twice this, "with sparsity"
    link_gb_per_second: float = PCIE_4_GB_PER_SECOND  # to the other GPUs, in one direction
    has_fp8: bool = True


# The L4 and L40S keep error-correcting codes in a sixteenth of their 24 and 48 GiB.
GPUS = {
    gpu.name: gpu
    for gpu in (
        GPU("l4", 22.5, 300, 121),
        GPU("l40s", 45, 864, 362),
        GPU("a100-40gb", 40, 1555, 312, 300, has_fp8=False),
        GPU("a100-80gb", 80, 2039, 312, 300, has_fp8=False),
        GPU("h100-pcie", 80, 2000, 756, 64),
        GPU("h100", 80, 3350, 989, 450),
        GPU("h200", 141, 4800, 989, 450),
    )
}
