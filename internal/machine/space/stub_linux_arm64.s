#include "go_asm.h"
#include "textflag.h"

#define SYS_write 64
#define SYS_exit_group 94
#define SYS_futex 98
#define SYS_prctl 167
#define SYS_getppid 173
#define SYS_clone 220
#define SYS_mmap 222
#define CLONE_VM_BIT 8

// stub mirrors the x86-64 one, which has the commentary.
// R19 is the thread's mailbox and R20 the current record.
TEXT stub<>(SB), NOSPLIT|NOFRAME, $0
	MOVD $0, R4
	MOVD $const_firstMailboxFD, R5

process:
	MOVD R4, R21
	MOVD R5, R4
	MOVD $const_mailboxesAddress, R19
	MOVD R19, R0
	MOVD $const_mailboxesSize, R1
	MOVD $3, R2
	MOVD $0x11, R3
	MOVD $0, R5
	MOVD $SYS_mmap, R8
	SVC
	CMP  R0, R19
	BNE  exit
	ADD  $const_controlBoxOffset, R19
	CBZ  R21, wait
	MOVD $1, R0
	MOVD $9, R1
	MOVD $SYS_prctl, R8
	SVC
	MOVD $SYS_getppid, R8
	SVC
	CMP  R0, R21
	BEQ  wait

exit:
	MOVD $1, R0
	MOVD $SYS_exit_group, R8
	SVC

wait:
	LDARW (R19), R0
	CBNZ R0, work
	MOVD R19, R0
	MOVD $0, R1
	MOVD $0, R2
	MOVD $0, R3
	MOVD $SYS_futex, R8
	SVC
	B    wait

work:
	MOVD const_boxFirst(R19), R20

next:
	MOVD const_boxEnd(R19), R0
	CMP  R0, R20
	BEQ  reply
	MOVD const_recordFrom(R20), R0
	MOVD const_recordTo(R20), R1
	MOVD (R0), R0
	MOVD R0, (R1)
	MOVD const_recordNumber(R20), R8
	LDP  (const_recordArgs+0)(R20), (R0, R1)
	LDP  (const_recordArgs+16)(R20), (R2, R3)
	LDP  (const_recordArgs+32)(R20), (R4, R5)
	MOVD R0, R21
	SVC
	CBNZ R0, returned
	CMP  $SYS_clone, R8
	BNE  returned
	TBZ  $CLONE_VM_BIT, R21, process
	MOVD R5, R19
	B    wait

returned:
	MOVD R0, const_recordResult(R20)
	TBZ  $63, R0, advance
	MOVBU const_recordMayFail(R20), R1
	CBNZ R1, advance
	CMN  $4, R0
	BEQ  next
	B    reply

advance:
	ADD  $const_recordSize, R20
	B    next

reply:
	MOVWU const_boxReplyFD(R19), R0
	STLRW ZR, (R19)
	ADD  $const_boxOne, R19, R1
	MOVD $8, R2
	MOVD $SYS_write, R8
	SVC
	B    wait

TEXT ·stubStart(SB), NOSPLIT, $0-8
	MOVD $stub<>(SB), R0
	MOVD R0, ret+0(FP)
	RET
