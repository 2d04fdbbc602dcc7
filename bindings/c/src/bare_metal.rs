//! Memory and panics, where there is no operating system.

use core::alloc::{GlobalAlloc, Layout};
use core::cell::UnsafeCell;
use core::ffi::c_void;
use core::ptr::{self, NonNull};

use linked_list_allocator::Heap;

use crate::status::bitgrad_status::{BITGRAD_ERROR_USAGE, BITGRAD_OK};
use crate::status::{bitgrad_error, bitgrad_status, report};

/// Less than this could not even hold an error's message.
const LEAST_ARENA_BYTES: usize = 1024;

enum Source {
    None,
    Arena(Heap),
    Caller(unsafe extern "C" fn(usize, usize) -> *mut c_void, unsafe extern "C" fn(*mut c_void)),
}

struct Memory(UnsafeCell<Source>);

// SAFETY: the header lets only one thread or interrupt at a time into the library.
unsafe impl Sync for Memory {}

#[global_allocator]
static MEMORY: Memory = Memory(UnsafeCell::new(Source::None));

// SAFETY: both sources give blocks of the size and alignment that are asked for, or null.
unsafe impl GlobalAlloc for Memory {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: nothing else refers to the source, and its caller has vouched for it.
        unsafe {
            match &mut *self.0.get() {
                Source::None => ptr::null_mut(),
                Source::Arena(heap) => {
                    heap.allocate_first_fit(layout).map_or(ptr::null_mut(), NonNull::as_ptr)
                }
                // `aligned_alloc` wants a multiple of the alignment.
                Source::Caller(allocate, _) => {
                    allocate(layout.align(), layout.pad_to_align().size()).cast()
                }
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above, and the source never changes once it has given a block.
        unsafe {
            match &mut *self.0.get() {
                Source::None => {}
                Source::Arena(heap) => heap.deallocate(NonNull::new_unchecked(block), layout),
                Source::Caller(_, free) => free(block.cast()),
            }
        }
    }
}

pub(crate) fn has_memory() -> bool {
    // SAFETY: nothing else refers to the source.
    !matches!(unsafe { &*MEMORY.0.get() }, Source::None)
}

unsafe fn set(
    error: *mut bitgrad_error,
    source: impl FnOnce() -> Result<Source, &'static str>,
) -> bitgrad_status {
    let source = if has_memory() { Err("the library has its memory already") } else { source() };
    // SAFETY: nothing else refers to the source, and the caller vouches for the pointer.
    unsafe {
        match source.map(|source| *MEMORY.0.get() = source) {
            Ok(()) => report(error, BITGRAD_OK, &""),
            Err(text) => report(error, BITGRAD_ERROR_USAGE, &text),
        }
    }
}

/// Gives the library all the memory that it will use, for good. Call this or `bitgrad_set_allocator`
/// once, before anything else.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_set_arena(
    arena: *mut c_void,
    size: usize,
    error: *mut bitgrad_error,
) -> bitgrad_status {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        set(error, || match () {
            _ if arena.is_null() => Err("`arena` is null"),
            _ if size < LEAST_ARENA_BYTES => Err("the arena is too small"),
            _ => Ok(Source::Arena(Heap::new(arena.cast(), size))),
        })
    }
}

/// Has the library take its memory from two functions, such as `aligned_alloc` and `free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bitgrad_set_allocator(
    allocate: Option<unsafe extern "C" fn(alignment: usize, size: usize) -> *mut c_void>,
    release: Option<unsafe extern "C" fn(block: *mut c_void)>,
    error: *mut bitgrad_error,
) -> bitgrad_status {
    let source = allocate.zip(release).map(|(allocate, release)| Source::Caller(allocate, release));
    // SAFETY: the caller vouches for the pointer.
    unsafe { set(error, || source.ok_or("a function is null")) }
}

/// Nothing can unwind here, so a panic ends as a failed `assert` does.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}
