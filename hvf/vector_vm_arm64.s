//go:build vm

#include "textflag.h"

// These are the test's two ends of a call through the stub. Go has no assembly files for tests alone.

TEXT ·callStub(SB), NOSPLIT, $16-40
	MOVD stub+0(FP), R10
	MOVD first+8(FP), R0
	MOVD second+16(FP), R1
	MOVD value+24(FP), R2
	MOVD $target<>(SB), R3
	MOVD received+32(FP), R19
	VEOR V0.B16, V0.B16, V0.B16
	CALL (R10)
	RET

TEXT target<>(SB), NOSPLIT|NOFRAME, $0-0
	STP   (R0, R1), (R19)
	FMOVQ F0, 16(R19)
	RET
