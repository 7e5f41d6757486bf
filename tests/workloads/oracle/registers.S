// SPDX-License-Identifier: GPL-2.0-only
// Frames whose CFA is in a register that callees save, and a callee that overwrites those.

	.text

.macro begin name
	.globl \name
	.type \name, %function
	.p2align 4
\name:
	.cfi_startproc
.endm

.macro end name
	.cfi_endproc
	.size \name, . - \name
.endm

#ifdef __x86_64__

.macro save register
	push \register
	.cfi_adjust_cfa_offset 8
	.cfi_rel_offset \register, 0
.endm

.macro restore register
	pop \register
	.cfi_adjust_cfa_offset -8
	.cfi_restore \register
.endm

.macro cfa_in name, register
	begin \name
	save \register
	mov %rsp, \register
	.cfi_def_cfa_register \register
	sub $100, %rsp
	and $-64, %rsp
	call *%rdi
	mov \register, %rsp
	.cfi_def_cfa_register %rsp
	restore \register
	ret
	end \name
.endm

	cfa_in cfa_in_first_register, %rbx
	cfa_in cfa_in_second_register, %r12

	begin clobber_registers
	save %r12
	save %rbx
	mov $1, %ebx
	mov $2, %r12d
	restore %rbx
	restore %r12
	ret
	end clobber_registers

#else

.macro save first, second
	stp \first, \second, [sp, -16]!
	.cfi_def_cfa_offset 16
	.cfi_offset \first, -16
	.cfi_offset \second, -8
.endm

.macro restore first, second
	ldp \first, \second, [sp], 16
	.cfi_def_cfa_offset 0
	.cfi_restore \first
	.cfi_restore \second
.endm

.macro cfa_in name, register
	begin \name
	save \register, x30
	mov \register, sp
	.cfi_def_cfa_register \register
	sub x9, sp, 100
	and sp, x9, -64
	blr x0
	mov sp, \register
	.cfi_def_cfa_register sp
	restore \register, x30
	ret
	end \name
.endm

	cfa_in cfa_in_first_register, x19
	cfa_in cfa_in_second_register, x20

	begin clobber_registers
	save x19, x20
	mov x19, 1
	mov x20, 2
	restore x19, x20
	ret
	end clobber_registers

#endif

	.section .note.GNU-stack, "", %progbits
