#include "textflag.h"

// withVector is called from C as f(a, b, pointer, target). It goes on to target(a, b, *pointer),
// with the 16 bytes in V0, where purego cannot put them.
TEXT withVector<>(SB), NOSPLIT|NOFRAME, $0-0
	FMOVQ (R2), F0
	JMP   (R3)

// A Go reference to the function would be to a wrapper, so its address is published as data.
GLOBL ·withVectorAddress(SB), NOPTR|RODATA, $8
DATA ·withVectorAddress(SB)/8, $withVector<>(SB)
