"""The rates at which every estimate of time takes a B200 to work. None of them was measured by this project."""

INSTRUCTIONS_PER_SECOND = 36e12
BYTES_PER_SECOND = 7e12
BFLOAT16_FLOPS = 1.5e15
FP4_FLOPS = 5.5e15
ATTENTION_FLOPS = 1e15
#: What one rank sends, or receives, over NVLink.
LINK_BYTES_PER_SECOND = 6e11
#: What starting and draining any kernel costs the GPU.
KERNEL_SECONDS = 2e-6
