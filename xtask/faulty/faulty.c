// SPDX-License-Identifier: GPL-2.0-only
/*
 * A module that does what the workbench must catch. Load it only in a guest.
 */

#include <linux/module.h>
#include <linux/string.h>
#include <linux/task_work.h>

static char *fault = "";
module_param(fault, charp, 0);
MODULE_PARM_DESC(fault, "warning or oops");

/* Mainline kernels do not export this. */
static void *debian_only __used = task_work_add;

static int __init faulty_init(void)
{
	int *volatile nowhere = NULL;

	WARN_ON(!strcmp(fault, "warning"));
	if (!strcmp(fault, "oops"))
		*nowhere = 1;
	return 0;
}
module_init(faulty_init);

MODULE_DESCRIPTION("Warns or oopses on request");
MODULE_LICENSE("GPL");
