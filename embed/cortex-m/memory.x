/* A part of an STM32F405. In RAM, 16 KiB of stack, and then the heap and the statics. */
MEMORY
{
  FLASH : ORIGIN = 0x08000000, LENGTH = 200K
  RAM : ORIGIN = 0x20004000, LENGTH = 66K
}

/* Below the heap, so that a stack overflow is a fault. */
_stack_start = ORIGIN(RAM);
_stack_end = 0x20000000;
