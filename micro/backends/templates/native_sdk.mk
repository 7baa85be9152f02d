# Builds native.mpy with MicroPython's own tools, 1.25 or later, for a core that `microtrain export` cannot compile for.
#     make MPY_DIR=path/to/micropython
# Then copy native.mpy into the package directory. Written by microtrain.
ARCH ?= xtensawin
MOD = native
SRC = native.c
LINK_RUNTIME = 1
CFLAGS_EXTRA = -O2 -ffreestanding -fno-jump-tables -fno-tree-loop-distribute-patterns

include $(MPY_DIR)/py/dynruntime.mk
