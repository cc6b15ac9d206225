// A file that is linked as a shared library gets no `.interp` section, and cannot be run without one.

#[cfg(target_arch = "x86_64")]
#[used]
#[unsafe(link_section = ".interp")]
static INTERPRETER: [u8; 28] = *b"/lib64/ld-linux-x86-64.so.2\0";

#[cfg(target_arch = "aarch64")]
#[used]
#[unsafe(link_section = ".interp")]
static INTERPRETER: [u8; 27] = *b"/lib/ld-linux-aarch64.so.1\0";
