//! Sets FFmpeg up, keeps its log off standard error, and listens to that for errors that no call returns.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use ffmpeg_next::ffi;

thread_local! {
    /// The FFmpeg object that this thread listens to, until that logs an error.
    static WATCHED: Cell<*const c_void> = const { Cell::new(ptr::null()) };
}

/// Sets FFmpeg up and takes over its log for the whole process, the first time that it is called.
pub fn ensure_available() -> Result<()> {
    static STARTED: LazyLock<Result<(), ffmpeg_next::Error>> = LazyLock::new(|| {
        // SAFETY: `on_log_message` may run on any thread, follows none of its pointers and can't panic.
        unsafe { ffi::av_log_set_callback(Some(on_log_message)) }
        ffmpeg_next::format::network::init();
        ffmpeg_next::init()
    });
    STARTED.context("can't start FFmpeg")
}

/// The result of `call`, and whether `object` logged an error meanwhile.
pub fn with_error_flag<T>(object: *const c_void, call: impl FnOnce() -> T) -> (T, bool) {
    WATCHED.set(object);
    let result = call();
    (result, WATCHED.replace(ptr::null()).is_null())
}

/// Generic because C's `va_list` is another type on each platform.
extern "C" fn on_log_message<Arguments>(object: *mut c_void, level: c_int, _: *const c_char, _: Arguments) {
    if level <= ffi::AV_LOG_ERROR && ptr::eq(WATCHED.get(), object) {
        WATCHED.set(ptr::null());
    }
}
