/// With glibc's, a third of the commit thread's time goes to allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// `mi_option_purge_delay`, for which the bindings have no name.
const PURGE_DELAY_MS: libmimalloc_sys::mi_option_t = 15;

fn main() -> std::process::ExitCode {
    // Memory goes back only while threads work, so what a burst frees in its last second would stay.
    // SAFETY: it only sets a parameter, and no other thread exists yet.
    unsafe { libmimalloc_sys::mi_option_set(PURGE_DELAY_MS, 100) };
    xce_controller::main()
}
