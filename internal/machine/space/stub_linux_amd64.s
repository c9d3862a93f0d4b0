#include "go_asm.h"
#include "textflag.h"

#define SYS_write 1
#define SYS_mmap 9
#define SYS_clone 56
#define SYS_getppid 110
#define SYS_prctl 157
#define SYS_futex 202
#define SYS_exit_group 231
#define CLONE_VM 0x100

// stub is all the code that a space runs. It is position independent and uses no stack.
// BX is the thread's mailbox and R12 the current record. clone ignores its last two arguments
// here, so they tell the new task its parent's pid and its mailbox: an address for a thread,
// a descriptor for a process.
TEXT stub<>(SB), NOSPLIT|NOFRAME, $0
	XORL R8, R8
	MOVL $const_firstMailboxFD, R9

process:
	MOVQ R8, R13
	MOVQ R9, R8
	MOVL $const_mailboxesAddress, DI
	MOVL $const_mailboxesSize, SI
	MOVL $3, DX // PROT_READ|PROT_WRITE
	MOVL $0x11, R10 // MAP_SHARED|MAP_FIXED
	XORL R9, R9
	MOVL $SYS_mmap, AX
	SYSCALL
	CMPQ AX, DI
	JNE  exit
	LEAQ const_controlBoxOffset(AX), BX
	TESTQ R13, R13
	JEQ  wait

	// A clone loses its death signal, and the parent may die before it is set again.
	MOVL $1, DI // PR_SET_PDEATHSIG
	MOVL $9, SI // SIGKILL
	MOVL $SYS_prctl, AX
	SYSCALL
	MOVL $SYS_getppid, AX
	SYSCALL
	CMPQ AX, R13
	JEQ  wait

exit:
	MOVL $1, DI
	MOVL $SYS_exit_group, AX
	SYSCALL

wait:
	CMPL const_boxBusy(BX), $0
	JNE  work
	MOVQ BX, DI
	XORL SI, SI // FUTEX_WAIT
	XORL DX, DX
	XORL R10, R10
	MOVL $SYS_futex, AX
	SYSCALL
	JMP  wait

work:
	MOVQ const_boxFirst(BX), R12

next:
	CMPQ R12, const_boxEnd(BX)
	JEQ  reply
	MOVQ const_recordFrom(R12), AX
	MOVQ const_recordTo(R12), DI
	MOVQ (AX), AX
	MOVQ AX, (DI)
	MOVQ const_recordNumber(R12), AX
	MOVQ (const_recordArgs+0)(R12), DI
	MOVQ (const_recordArgs+8)(R12), SI
	MOVQ (const_recordArgs+16)(R12), DX
	MOVQ (const_recordArgs+24)(R12), R10
	MOVQ (const_recordArgs+32)(R12), R8
	MOVQ (const_recordArgs+40)(R12), R9
	MOVQ AX, R13
	SYSCALL
	TESTQ AX, AX
	JNE  returned
	CMPQ R13, $SYS_clone
	JNE  returned
	TESTQ $CLONE_VM, DI
	JEQ  process
	MOVQ R9, BX
	JMP  wait

returned:
	MOVQ AX, const_recordResult(R12)
	TESTQ AX, AX
	JGE  advance
	CMPB const_recordMayFail(R12), $0
	JNE  advance
	CMPQ AX, $-4 // EINTR
	JEQ  next
	JMP  reply

advance:
	ADDQ $const_recordSize, R12
	JMP  next

reply:
	MOVL const_boxReplyFD(BX), DI
	MOVL $0, const_boxBusy(BX)
	LEAQ const_boxOne(BX), SI
	MOVL $8, DX
	MOVL $SYS_write, AX
	SYSCALL
	JMP  wait

TEXT ·stubStart(SB), NOSPLIT, $0-8
	LEAQ stub<>(SB), AX
	MOVQ AX, ret+0(FP)
	RET
